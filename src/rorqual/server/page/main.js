import { apiKey, get } from "./api.js";
import { refreshBatches } from "./batches.js";
import { startCharts } from "./charts.js";
import { startChat } from "./chat.js";
import { $, counted } from "./dom.js";

const POLL_MS = 1000;

function showState(state) {
  if ($("#state").textContent !== state) $("#state").textContent = $("#state").dataset.state = state;
}

function showServer({ state, served_model_name: model, worker_pids: workers, restarts }) {
  showState(state);
  if ($("#model").textContent !== model) $("#model").textContent = $("#model").title = model;
  const facts = [counted(workers.length, "worker"), ...(restarts ? [counted(restarts, "restart")] : [])];
  $("#workers").textContent = facts.join(" · ");
}

async function askForKey() {
  const [form, field] = [$("#key"), $("#key-text")];
  if (apiKey.get()) $("label", form).textContent = "That API key was refused. Try another.";
  showState("locked");
  form.hidden = false;
  field.focus();
  await new Promise((resolve) => {
    form.onsubmit = (event) => resolve(event.preventDefault());
  });
  apiKey.set(field.value.trim());
  form.reset();
  form.hidden = true;
}

startChat(() => $("#model").textContent);
const plot = startCharts();

for (;;) {
  try {
    const info = await get("server_info");
    showServer(info);
    plot(info);
    await refreshBatches();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    showState("unreachable");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
