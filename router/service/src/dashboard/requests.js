
// The parts of the page that show proxied requests: their latencies, the queue, and the records from GET /requests.

const latencies = [
  ["time_to_first_token", "First token"],
  ["time_per_output_token", "Each further token"],
  ["request_duration", "Whole request"],
  ["routing", "Routing"],
  ["tokenizing", "Tokenizing"],
  ["queue_wait", "Queue, if held"],
];

function milliseconds(value) {
  if (value === null) return none;
  if (value >= 1000) return `${(value / 1000).toFixed(value < 1e5 ? 1 : 0)} s`;
  return `${value.toFixed(value < 1 ? 2 : value < 100 ? 1 : 0)} ms`;
}

function quantilesOf({ count, p50_s, p99_s }) {
  return count === 0 ? muted(none) : [milliseconds(1000 * p50_s), muted(` / ${milliseconds(1000 * p99_s)}`)];
}

function drawLatencies(status) {
  const rows = Object.entries(status.recent_requests_by_model).filter(([, { finished }]) => finished > 0);
  const unrouted = status.recent_requests.finished - sum(rows, ([, { finished }]) => finished);
  const failed = ([, { failed }]) => element("span", { class: failed > 0 && "warning" }, whole(failed));
  const columns = [
    { title: "Model", cell: ([model]) => name(model) },
    { title: "Requests", number: true, cell: ([, { finished }]) => whole(finished) },
    { title: "Failed", number: true, cell: failed },
    ...latencies.map(([kind, title]) => ({ title, number: true, cell: ([, r]) => quantilesOf(r.latencies[kind]) })),
  ];
  drawTable(byId("latencies"), columns, rows, "No request has reached a worker");
  byId("unrouted").textContent = unrouted > 0 ? `${plural(unrouted, "request")} ended before reaching a worker.` : "";
  byId("latencies-card").hidden = status.recent_requests.finished === 0;
}

const poolColumns = [
  { title: "Model", cell: (p) => name(modelOf(p)) },
  { title: "Caches", cell: (p) => (p.overcommitted ? badge("notice", "overcommitted") : badge("good", "ok")) },
  { title: "Waiting", number: true, cell: (p) => whole(p.waiting_requests) },
  { title: "Longest wait", number: true, cell: (p) => (p.waiting_requests > 0 ? span(p.longest_wait_s) : muted(none)) },
  { title: "Time in prefill", number: true, cell: (p) => percent(p.prefill_share, 0) },
  { title: "Best time in prefill", number: true, cell: (p) => percent(p.best_prefill_share, 0) },
  { title: "Workers", number: true, cell: (p) => whole(p.workers) },
  { title: "Workers needed", number: true, cell: (p) => p.workers_needed?.toFixed(1) ?? muted(none) },
];

function drawQueue(status) {
  const pools = status.pools.filter((pool) => pool.workers_needed !== null || pool.waiting_requests > 0);
  byId("queue-card").hidden = pools.length === 0;
  drawTable(byId("queue"), poolColumns, pools, "");
}

const words = (code) => code.replaceAll("_", " ");

function outcomeOf({ outcome, status }) {
  if (outcome === "client_left") return badge("notice", "client left");
  return outcome === "failed" ? badge("warning", `failed, ${status}`) : badge("good", `${status}`);
}

/** What made the request fail or take longer, with the gravest first. */
function explanationOf(request) {
  const attempts = request.failed_attempts;
  const notes = attempts.map((a) => `${sourceName(a.worker_id, a.dp_rank)}: ${a.error}${a.retried ? ", retried" : ""}`);
  if (request.error && request.error !== attempts.at(-1)?.error) notes.unshift(request.error);
  for (const [cause, tokens] of Object.entries(request.missed_tokens)) {
    const holder = cause === "passed_over" && request.passed_over;
    const why = holder
      ? `held by ${sourceName(holder.worker_id, holder.dp_rank)}, passed over: ${words(holder.because)}`
      : words(cause.replace("tokens_", ""));
    notes.push(`${plural(tokens, "token")} ${why}`);
  }
  const hash = request.prefix_hash ? [muted(" prefix "), element("code", {}, request.prefix_hash)] : [];
  return element("span", { class: "wrap" }, notes.join("; "), hash);
}

const wholeOrNone = (value) => (value === null ? muted(none) : whole(value));
const timeColumn = (title, field) => ({ title, number: true, cell: (r) => milliseconds(r[field]) });

const requestColumns = [
  { title: "Time", cell: (r) => new Date(r.time_ms).toLocaleTimeString("en-GB") },
  { title: "Request", cell: (r) => name(r.request_id) },
  { title: "Status", cell: outcomeOf },
  { title: "Worker", cell: (r) => (r.worker_id === null ? muted(none) : name(sourceName(r.worker_id, r.dp_rank))) },
  timeColumn("Tokenizing", "tokenizing_ms"),
  timeColumn("Routing", "routing_ms"),
  { title: "Queue", number: true, cell: (r) => (r.queue_ms > 0 ? milliseconds(r.queue_ms) : muted(none)) },
  timeColumn("First token", "ttft_ms"),
  timeColumn("Whole", "total_ms"),
  { title: "Prompt", number: true, cell: (r) => wholeOrNone(r.prompt_tokens) },
  { title: "Predicted", number: true, cell: (r) => wholeOrNone(r.predicted_cached_tokens) },
  { title: "Hit", number: true, cell: (r) => wholeOrNone(r.reported_cached_tokens) },
  { title: "Errors and misses", cell: explanationOf },
];

const drawRequests = (requests, searching) =>
  drawTable(byId("requests"), requestColumns, requests, searching ? "No recent request matches" : "No request has ended");
