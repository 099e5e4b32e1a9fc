
// Each part of the page, drawn from one reply of GET /status.

const maxWorkerRows = 500;

const outcomes = [
  ["hit", "Cache hit", "Served from a worker's cache"],
  ["never_seen", "Never seen", "New text, which no router can help"],
  ["evicted", "Evicted", "Cached once, gone before its reuse"],
  ["passed_over", "Passed over", "Held by a worker that was not chosen"],
  ["tokens_unavailable", "Tokens unavailable", "The prompt could not be tokenized"],
  ["out_of_sync", "Out of sync", "The worker's events were missing"],
];

const reasons = {
  only_candidate: "The only worker in service",
  longest_prefix: "Holds the longest prefix",
  lighter_load: "Lighter load",
  cache_space: "Most room in its cache",
  rotation: "Next in turn",
};

const stateTones = { exact: "good", recovering: "notice", partial: "notice", trimmed: "warning" };

const tokensOf = (traffic, outcome) => (outcome === "hit" ? traffic.cached_tokens : traffic.missed_tokens[outcome]);
const shareOf = (traffic, outcome) => ratio(tokensOf(traffic, outcome), traffic.prompt_tokens);
/** Says so if the engines have not reported the hits, and the figure is the router's own prediction. */
const hitRateOf = (traffic) => percent(shareOf(traffic, "hit")) + (traffic.hit_rate_is_predicted ? " predicted" : "");
const sourceName = (worker, rank) => (rank > 0 ? `${worker}, rank ${rank}` : `${worker}`);
const modelOf = ({ model_name, routing_group }) => model_name + (routing_group === "default" ? "" : ` (${routing_group})`);
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const withCode = (text) => text.split("`").map((piece, index) => (index % 2 ? element("code", {}, piece) : piece));

function splitBar(traffic) {
  const title = outcomes.map(([outcome, label]) => `${label}: ${percent(shareOf(traffic, outcome))}`).join("\n");
  return bar(outcomes.map(([outcome]) => [outcome, shareOf(traffic, outcome) ?? 0]), title);
}

/** One for each data-parallel rank. */
function sourcesOf(status) {
  return status.workers.flatMap((worker) =>
    worker.ranks.map((rank) => ({
      ...rank,
      name: sourceName(worker.worker_id, rank.dp_rank),
      model: modelOf(worker),
      feed: worker.source,
      absence: rank.in_service ? "" : absenceOf(rank),
    })),
  );
}

function absenceOf(rank) {
  if (rank.drained) return "drained";
  if (rank.health === "failing") return "unhealthy";
  const codes = rank.problems.map(({ code }) => code);
  if (codes.includes("not_checked")) return "starting";
  const named = ["not_ready", "terminating", "ejected", "asleep", "wrong_model"].find((code) => codes.includes(code));
  return named ?? (rank.silent ? "silent" : "out of service");
}

function drawAbout(status) {
  const facts = [`policy ${status.policy}`, `up ${span(status.uptime_s)}`];
  if (status.other_replicas > 0) facts.push(plural(status.other_replicas + 1, "replica"));
  for (const broker of status.brokers) facts.push(`${broker.feed} ${broker.connected ? "connected" : "unreachable"}`);
  if (!status.ready) facts.push("not ready");
  byId("about").textContent = facts.join(" \u00b7 ");
}

/** The commands that get a first request through. `hasToken` is whether the router asked for one. */
function drawStart(status, hasToken) {
  byId("start").hidden = status.workers.length > 0;
  if (byId("start").hidden) return;
  const base = new URL(".", location.href).href;
  const post = (path, body, header = "") =>
    `curl ${base}${path}${header} -H 'Content-Type: application/json' -d '${JSON.stringify(body)}'`;
  const [url, endpoint] = ["http://ENGINE:8000", "tcp://ENGINE:5557"];
  const token = hasToken ? ' -H "Authorization: Bearer $KVATLAS_TOKEN"' : "";
  byId("start-register").textContent = post("register", { instance_id: "w1", model_name: "MODEL", url, endpoint }, token);
  const broker = status.brokers.find(({ feed }) => feed === "nats");
  byId("start-relay-text").hidden = byId("start-relay").hidden = !broker;
  byId("start-relay").textContent =
    `kvatlas relay --nats ${broker?.url} --worker w1 --model MODEL --url ${url} --endpoint ${endpoint}`;
  byId("start-base").textContent = `${base}v1`;
  const chat = { model: "MODEL", messages: [{ role: "user", content: "Hello" }] };
  byId("start-request").textContent = post("v1/chat/completions", chat);
}

function drawTiles(status, sources) {
  const recent = status.recent_traffic;
  const rate = requestRate(samplesOf(status));
  const count = (test) => sources.filter(test).length;
  const blocks = sum(sources, ({ blocks }) => blocks.gpu + blocks.cpu + blocks.disk);
  const prefill = sum(sources, (s) => s.active_prefill_tokens);
  const exact = count((s) => s.state === "exact");
  const compared = recent.compared_requests;
  const { finished, failed } = status.recent_requests;
  const left = status.departed_workers.length;
  const inSync = [`${exact} in exact sync`, ...(left > 0 ? [", ", badge("notice", `${whole(left)} ${left === 1 ? "has" : "have"} left`)] : [])];
  const failures = element("span", { class: failed > 0 && "warning" }, percent(ratio(failed, finished)));
  const hitTitle = recent.hit_rate_is_predicted ? "Predicted hit rate, 5 min" : "Hit rate, 5 min";
  const tiles = [
    [hitTitle, percent(shareOf(recent, "hit")), `${hitRateOf(status.traffic)} since the start`],
    ["Exact predictions", percent(recent.accuracy), compared ? `of ${plural(compared, "request")}` : "none compared"],
    ["Requests a second", rate?.toFixed(rate < 100 ? 1 : 0) ?? none, `${compact(status.traffic.requests)} in all`],
    ["Failed, 5 min", failures, `${compact(failed)} of ${plural(finished, "request")}`],
    ["In flight", whole(sum(sources, (s) => s.active_requests)), `${compact(prefill)} tokens to prefill`],
    ["Workers in service", `${count((s) => s.in_service)} of ${sources.length}`, inSync],
    ["Blocks indexed", compact(blocks), `${bytes(status.index_bytes)} of ${bytes(status.max_index_bytes)}`],
  ];
  const tile = ([title, figure, note]) =>
    element("div", { class: "card" }, element("dt", {}, title), element("dd", { class: "figure" }, figure),
      element("dd", { class: "muted" }, note));
  byId("tiles").replaceChildren(...tiles.map(tile));
}

/** Workers with one problem and remedy share a line, so that a fault of the whole fleet does not hide the others. */
function drawProblems(status) {
  const groups = new Map();
  for (const problem of status.problems) {
    const id = [problem.code, problem.severity, problem.remedy, "worker_id" in problem || problem.cause].join("\n");
    if (!groups.has(id)) groups.set(id, []);
    groups.get(id).push(problem);
  }
  const item = ([first, ...others]) => {
    const nameOf = (problem) => sourceName(problem.worker_id, problem.dp_rank);
    const cause =
      "worker_id" in first ? [element("strong", {}, nameOf(first)), `: ${first.cause}`] : sentence(first.cause);
    const details = [element("p", {}, cause)];
    if (others.length > 0) {
      const more = others.length > 5 ? ` and ${whole(others.length - 5)} more` : "";
      details.push(element("p", {}, `Also ${others.slice(0, 5).map(nameOf).join("; ")}${more}`));
    }
    details.push(element("p", { class: "muted" }, withCode(sentence(first.remedy))));
    return element("li", {}, badge(first.severity, first.code, first.severity), element("div", {}, details));
  };
  byId("problems").replaceChildren(...[...groups.values()].map(item));
  byId("problems-card").hidden = groups.size === 0;
  const warnings = [...groups.values()].filter(([first]) => first.severity === "warning").length;
  document.title = warnings > 0 ? `(${warnings}) kvatlas` : "kvatlas";
}

function drawSplit(traffic) {
  byId("split-bar").replaceChildren(splitBar(traffic));
  const row = ([outcome, label, meaning]) =>
    element("tr", {}, element("td", {}, key(outcome, label)),
      element("td", { class: "number" }, percent(shareOf(traffic, outcome))),
      element("td", { class: "muted" }, meaning));
  const predicted = ["hit", "Predicted hit", "Expected by the router, not reported by the engines"];
  const rows = traffic.hit_rate_is_predicted ? [predicted, ...outcomes.slice(1)] : outcomes;
  byId("split").replaceChildren(element("tbody", {}, rows.map(row)));
}

function drawModels(status) {
  const models = Object.entries(status.models);
  byId("models-card").hidden = models.length < 2;
  const columns = [
    { title: "Model", cell: ([model]) => name(model) },
    { title: "Requests", number: true, cell: ([, traffic]) => whole(traffic.requests) },
    { title: "Exact predictions", number: true, cell: ([, traffic]) => percent(traffic.accuracy) },
    { title: "Cache hit", number: true, cell: ([, traffic]) => hitRateOf(traffic) },
    ...outcomes.slice(1).map(([cause, title]) => ({ title, number: true, cell: ([, t]) => percent(shareOf(t, cause)) })),
  ];
  drawTable(byId("models"), columns, models, "");
}

function tierColumn(tier, title) {
  const cell = ({ blocks, capacity_blocks: capacity }) => {
    if (capacity[tier] === 0) return blocks[tier] > 0 ? `${compact(blocks[tier])} blocks` : muted(none);
    const share = blocks[tier] / capacity[tier];
    return [percent(share, 0), bar([["accuracy", share]], `${whole(blocks[tier])} of ${whole(capacity[tier])} blocks`)];
  };
  const used = (source) => tier === "gpu" || source.blocks[tier] + source.capacity_blocks[tier] > 0;
  return { title, number: true, cell, used, value: (source) => source.blocks[tier] };
}

const figureColumn = (title, value, format = compact) =>
  ({ title, number: true, value, cell: (s) => format(value(s)) });
const troubleOf = (source) => sum(source.problems, ({ severity }) => (severity === "warning" ? 100 : 1));

function errorsOf({ errors }) {
  if (!errors?.recent) return muted("0");
  const title = `${span(errors.last_error_s)} ago: ${errors.last_error}`;
  return element("span", { class: "warning", title }, `${compact(errors.recent)}, ${errors.last_cause}`);
}

const workerColumns = [
  { title: "Worker", value: (s) => s.name, cell: (s) => name(s.name) },
  { title: "Model", value: (s) => s.model, cell: (s) => name(s.model) },
  {
    title: "State",
    value: (s) => troubleOf(s) + (s.absence ? 10 : 0) + (s.state === "exact" ? 0 : 1),
    cell: (s) => [
      badge(stateTones[s.state], s.state, `Feed: ${s.feed}`),
      ...(s.absence ? [badge(s.drained ? "notice" : "warning", s.absence)] : []),
      ...s.problems
        .filter(({ code, severity }) => severity === "warning" && code !== s.absence)
        .map((problem) => badge("warning", problem.code, problem.cause)),
    ],
  },
  tierColumn("gpu", "GPU cache"),
  tierColumn("cpu", "Host cache"),
  tierColumn("disk", "Disk cache"),
  figureColumn("In flight", (s) => s.active_requests),
  figureColumn("To prefill", (s) => s.active_prefill_tokens),
  figureColumn("Requests", (s) => s.traffic.requests),
  { title: "Errors, 5 min", number: true, value: (s) => s.errors?.recent ?? 0, cell: errorsOf },
  {
    title: "Hits and misses",
    number: true,
    value: (s) => s.traffic.hit_rate,
    cell: (s) => [hitRateOf(s.traffic), splitBar(s.traffic)],
  },
  figureColumn("Last event", (s) => s.last_event_s, span),
];

const collator = new Intl.Collator("en", { numeric: true });

/** `order` is {title, descending}. */
function drawWorkers(sources, filter, order) {
  const words = filter.toLowerCase().split(/\s+/);
  const shown = sources.filter((source) => {
    const text = [source.name, source.model, source.state, source.absence, ...source.problems.map((p) => p.code)];
    return words.every((word) => text.join(" ").toLowerCase().includes(word));
  });
  const { value } = workerColumns.find(({ title }) => title === order.title);
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a ?? 1e12) - (b ?? 1e12));
  shown.sort((a, b) => (order.descending ? -1 : 1) * compare(value(a), value(b)) || compare(a.name, b.name));

  const heading = (title) => () =>
    element("th", { "aria-sort": title === order.title && (order.descending ? "descending" : "ascending") },
      element("button", { type: "button" }, title));
  const columns = workerColumns
    .filter(({ used }) => !used || sources.some(used))
    .map((column) => ({ ...column, heading: heading(column.title) }));
  const rows = shown.slice(0, maxWorkerRows);
  drawTable(byId("workers"), columns, rows, sources.length > 0 ? "No worker matches the filter" : "No worker is known");
  byId("worker-count").textContent = (rows.length < sources.length ? `${rows.length} of ` : "") + whole(sources.length);
}

function mannerOf({ how, last_heard_s: heard }) {
  if (how === "went_silent") return badge("warning", heard === null ? "went silent" : `went silent ${span(heard)} ago`);
  return badge("notice", how === "goodbye" ? "said goodbye" : how);
}

const departureColumns = [
  { title: "Worker", cell: (d) => name(sourceName(d.worker_id, d.dp_rank)) },
  { title: "Model", cell: (d) => name(modelOf(d)) },
  { title: "When", cell: (d) => `${span(d.age_s)} ago` },
  { title: "How", cell: mannerOf },
  { title: "Last error", cell: (d) => (d.errors?.last_error ? name(d.errors.last_error) : muted(none)) },
];

function drawDepartures(status) {
  byId("departures-card").hidden = status.departed_workers.length === 0;
  drawTable(byId("departures"), departureColumns, status.departed_workers, "");
}

function reasonOf(decision) {
  const notes = [reasons[decision.reason] ?? decision.reason];
  const forgone = decision.best_cached_tokens - decision.cached_tokens;
  if (forgone > 0) notes.push(muted(`; another worker held ${whole(forgone)} more tokens`));
  if (decision.provisional_tokens > 0) notes.push(muted("; hit expected from recent requests"));
  if (decision.text_only) notes.push(muted("; routed on text, without tokens"));
  return decision.failed ? [badge("warning", "failed"), " ", ...notes] : notes;
}

function reportedOf({ reported_cached_tokens: reported, cached_tokens: predicted, text_only }) {
  if (reported === null) return muted(none);
  return element("span", { class: reported !== predicted && !text_only && "notice" }, whole(reported));
}

const decisionColumns = [
  { title: "Age", number: true, cell: (d) => span(d.age_s) },
  { title: "Request", cell: (d) => (d.request_id ? name(d.request_id) : muted(none)) },
  { title: "Worker", cell: (d) => name(sourceName(d.worker_id, d.dp_rank)) },
  { title: "Prompt", number: true, cell: (d) => whole(d.isl_tokens) },
  { title: "Predicted hit", number: true, cell: (d) => whole(d.cached_tokens) },
  { title: "Engine's hit", number: true, cell: reportedOf },
  { title: "In flight", number: true, cell: (d) => whole(d.active_requests) },
  { title: "Why", cell: reasonOf },
];

/** `failures` are the records of the requests that failed lately. */
function drawDecisions(status, failures) {
  const failed = new Set(failures.map(({ request_id }) => request_id));
  const rows = status.decisions.map((decision) => ({ ...decision, failed: failed.has(decision.request_id) }));
  drawTable(byId("decisions"), decisionColumns, rows, "No request has been routed");
}
