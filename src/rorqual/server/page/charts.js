import { $, counted, fromTemplate, number } from "./dom.js";

const WINDOW_SECONDS = 120;
const SMOOTHED_SAMPLES = 5;

const percent = (share) => `${number(100 * share, share > 0 && share < 0.1 ? 1 : 0)}%`;
const ratio = (part, whole) => (whole > 0 ? part / whole : null);

// `now` sums the attention groups; `gained` is how much one of its totals grew lately.
// A value of null means that there was nothing to measure.
const CHARTS = [
  {
    id: "throughput",
    title: "Output tokens/s",
    format: number,
    value: (now, gained) => ratio(gained("generated_tokens_total"), gained("seconds")),
    detail: (now) => `now, ${counted(now.generated_tokens_total, "token")} in all`,
  },
  {
    id: "queue",
    title: "Queue",
    format: number,
    value: (now) => now.waiting,
    detail: (now) => `waiting, ${number(now.running)} running`,
  },
  {
    id: "kv",
    title: "KV cache in use",
    format: percent,
    isShare: true,
    value: (now) => ratio(now.used_tokens, now.capacity),
    detail: (now) => (now.capacity ? `of ${counted(now.capacity, "token")}` : ""),
  },
  {
    id: "hits",
    title: "Prefix cache hits",
    format: percent,
    isShare: true,
    value: (now, gained) => ratio(gained("cache_hit_tokens_total"), gained("prompt_tokens_total")),
    detail: () => "of prompt tokens",
  },
  {
    id: "accept",
    title: "Accept length",
    format: (value) => number(value, 2),
    value: (now, gained) => ratio(gained("verified_tokens_total"), gained("verify_steps_total")),
    detail: () => "tokens a step",
  },
];

// Returns the function that takes each reply of /server_info.
export function startCharts() {
  const charts = CHARTS.map((chart) => {
    const element = fromTemplate("chart");
    element.id = chart.id;
    $("h2", element).textContent = chart.title;
    $("#charts").append(element);
    return { ...chart, element, points: [] };
  });
  let samples = [];

  return (info) => {
    const now = summed(info);
    if (now.generated_tokens_total < samples.at(-1)?.generated_tokens_total) samples = []; // a new server
    samples = [...samples.slice(1 - SMOOTHED_SAMPLES), now];
    const gained = (total) => now[total] - samples[0][total];
    for (const chart of charts) {
      const value = chart.value(now, gained);
      chart.points = chart.points.filter(({ at }) => at > now.seconds - WINDOW_SECONDS);
      chart.points.push({ at: now.seconds, value });
      $(".value", chart.element).textContent = value === null ? "–" : chart.format(value);
      $(".detail", chart.element).textContent = chart.detail(now);
      draw(chart);
    }
  };
}

function summed({ internal_states: groups, max_total_num_tokens: tokens }) {
  const now = { seconds: performance.now() / 1000, capacity: (tokens ?? 0) * groups.length };
  const fields = [
    "running", "waiting", "used_tokens", "generated_tokens_total", "prompt_tokens_total",
    "cache_hit_tokens_total", "verify_steps_total", "verified_tokens_total",
  ];
  for (const field of fields) now[field] = groups.reduce((sum, group) => sum + group[field], 0);
  return now;
}

function draw({ element, points, isShare }) {
  const top = isShare ? 1 : roundUp(Math.max(1, ...points.map(({ value }) => value ?? 0)));
  const end = points.at(-1).at;
  const span = Math.max(end - points[0].at, WINDOW_SECONDS / 4);
  const runs = [[]];
  for (const { at, value } of points) {
    if (value === null) runs.push([]);
    else runs.at(-1).push([100 - (100 * (end - at)) / span, 100 - (100 * value) / top]);
  }
  const drawn = runs.filter((run) => run.length);
  const line = (run) => `M${run[0]}L${run.join(" ")}`;
  const area = (run) => `${line(run)}V100H${run[0][0]}Z`;
  $(".line", element).setAttribute("d", drawn.map(line).join(""));
  $(".area", element).setAttribute("d", drawn.map(area).join(""));
  $(".scale", element).textContent = `0–${isShare ? percent(top) : number(top)}`;
}

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 5, 8, 10].find((step) => step * magnitude >= value) * magnitude;
}
