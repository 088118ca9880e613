import { stream } from "./api.js";
import { $, counted, fromTemplate, number } from "./dom.js";

const turns = $("#turns");
const question = $("#question");

export function startChat(modelName) {
  let history = [];
  let inFlight = null;

  $("#ask").onsubmit = async (event) => {
    event.preventDefault();
    const content = question.value.trim();
    if (!content || inFlight) return;
    question.value = "";
    const chat = history;
    const asked = { role: "user", content };
    inFlight = new AbortController();
    showBusy(true);
    const answer = await converse(modelName(), [...chat, asked], inFlight.signal);
    if (answer) chat.push(asked, { role: "assistant", content: answer });
    else if (!inFlight.signal.aborted) question.value ||= content;
    inFlight = null;
    showBusy(false);
  };
  question.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("#ask").requestSubmit();
  };
  $("#stop").onclick = () => inFlight?.abort();
  $("#clear").onclick = () => {
    inFlight?.abort();
    history = [];
    turns.replaceChildren();
    question.focus();
  };
}

function showBusy(busy) {
  $("#send").hidden = busy;
  $("#stop").hidden = !busy;
  turns.ariaBusy = busy;
}

// Shows the last message and its reply. Returns the answer, without its reasoning.
async function converse(model, messages, signal) {
  const bubble = document.createElement("article");
  Object.assign(bubble, { className: "turn user", dir: "auto" });
  bubble.textContent = messages.at(-1).content;
  const reply = fromTemplate("reply");
  turns.append(bubble, reply);
  turns.scrollTop = turns.scrollHeight;

  const [fold, content, footer] = reply.children;
  const temperature = $("#temperature").valueAsNumber;
  const body = { model, messages, temperature, stream: true, stream_options: { include_usage: true } };
  const started = performance.now();
  const notes = [];
  let firstToken, usage;
  try {
    for await (const event of stream("v1/chat/completions", body, signal)) {
      usage = event.usage ?? usage;
      const { delta = {}, finish_reason: ending } = event.choices[0] ?? {};
      if (delta.reasoning_content || delta.content) firstToken ??= performance.now();
      if (ending === "length") notes.push("Reached the length limit");
      if (ending === "abort") notes.push("Stopped by the server");
      following(() => {
        if (delta.reasoning_content) {
          fold.hidden = false;
          $(".reasoning", fold).append(delta.reasoning_content);
        }
        const text = content.hasChildNodes() ? delta.content : delta.content?.trimStart();
        if (text) {
          $("summary", fold).textContent = "Reasoning";
          content.append(text);
        }
      });
    }
    notes.push(...figures(usage, started, firstToken));
  } catch (error) {
    notes.push(signal.aborted ? "Stopped" : error.message);
    footer.classList.toggle("problem", !signal.aborted);
  }
  const thought = usage?.completion_tokens_details?.reasoning_tokens;
  following(() => {
    $("summary", fold).textContent = thought ? `Reasoning · ${counted(thought, "token")}` : "Reasoning";
    footer.textContent = notes.join(" · ");
  });
  return content.textContent;
}

function figures(usage, started, firstToken) {
  if (!usage || !firstToken) return [];
  const seconds = (performance.now() - started) / 1000;
  return [
    counted(usage.completion_tokens, "token"),
    `${number(usage.completion_tokens / seconds)} tokens/s`,
    `first after ${number(firstToken - started)} ms`,
  ];
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}
