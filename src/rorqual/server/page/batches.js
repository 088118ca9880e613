import { get } from "./api.js";
import { $, fromTemplate, number } from "./dom.js";

const SHOWN = 20;

export async function refreshBatches() {
  const list = $("#batch-list");
  const note = $("#batch-note");
  try {
    const { data, has_more: more } = await get(`v1/batches?limit=${SHOWN}`);
    // Rows are kept, not rebuilt, so that bars glide and an id can be selected.
    const rows = new Map([...list.children].map((row) => [row.dataset.id, row]));
    const wanted = data.map((batch) => fill(rows.get(batch.id) ?? newRow(batch), batch));
    if (wanted.length !== rows.size || wanted[0] !== list.children[0]) list.replaceChildren(...wanted);
    if (more) note.textContent = `These are the newest ${SHOWN}.`;
    else note.textContent = data.length ? "" : "None yet. Jobs sent to /v1/batches appear here.";
  } catch (error) {
    note.textContent = error.message;
  }
}

function newRow({ id, metadata }) {
  const row = fromTemplate("batch");
  row.dataset.id = id;
  $(".name", row).textContent = metadata?.name ?? metadata?.description ?? id;
  $(".name", row).title = $(".bar", row).ariaLabel = id;
  return row;
}

function fill(row, { status, errors, request_counts: { total, completed, failed } }) {
  const percent = (count) => (total ? (100 * count) / total : 0);
  const counts = total ? [`${number(completed)} of ${number(total)}`] : [];
  if (failed) counts.push(`${number(failed)} failed`);
  $(".counts", row).textContent = counts.join(", ");
  $(".pill", row).textContent = status.replace("_", " ");
  $(".pill", row).dataset.state = status;
  $(".bar", row).ariaValueNow = Math.round(percent(completed + failed));
  $(".good", row).style.width = `${percent(completed)}%`;
  $(".bad", row).style.width = `${percent(failed)}%`;
  $(".problem", row).textContent = errors?.data[0]?.message ?? "";
  return row;
}
