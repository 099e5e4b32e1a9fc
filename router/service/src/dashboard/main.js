
// Polls GET /status and GET /requests, and keeps what the reader chose: the token, the filters, the order and the pause.

const pollIntervalMs = 2000;
const pollTimeoutMs = 10000;
const tokenItem = "kvatlas-token";

let latest = null;
let failures = [];
let receivedAt = 0;
let order = { title: "State", descending: true };
let pointerX = null;
let paused = false;
let timer = null;

function draw() {
  if (!latest) return;
  const sources = sourcesOf(latest);
  drawAbout(latest);
  drawStart(latest, sessionStorage.getItem(tokenItem) !== null);
  drawTiles(latest, sources);
  drawProblems(latest);
  drawRates(latest, pointerX);
  drawSplit(latest.recent_traffic);
  drawLatencies(latest);
  drawQueue(latest);
  drawModels(latest);
  drawWorkers(sources, byId("filter").value, order);
  drawDepartures(latest);
  drawDecisions(latest, failures);
}

const showLink = (tone, text) => byId("link").replaceChildren(badge(tone, text));

function showMain(shown) {
  document.querySelector("main").hidden = !shown;
  byId("sign-in").hidden = shown;
}

function askForToken(refused) {
  sessionStorage.removeItem(tokenItem);
  showMain(false);
  showLink("notice", "Signed out");
  byId("sign-in-error").textContent = refused ? "The service refused that token." : "";
  byId("token").focus();
}

/** A worker's id may be an integer too large for a double. */
const parse = (text) => JSON.parse(text.replace(/([{,]"worker_id":)(-?\d+)/g, '$1"$2"'));

class TokenNeeded extends Error {}

async function get(path) {
  const token = sessionStorage.getItem(tokenItem);
  // The path is relative, so the page also works under a reverse proxy's prefix.
  const reply = await fetch(path, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(pollTimeoutMs),
  });
  if (reply.status === 401 || reply.status === 403) throw new TokenNeeded();
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return parse(await reply.text());
}

/** The query for the requests that the reader wants to see. It is empty for all of them. */
function wantedRequests() {
  const id = byId("search").value.trim().toWellFormed();
  const parts = [id && `request_id=${encodeURIComponent(id)}`, byId("failed-only").checked && "outcome=failed"];
  return parts.filter(Boolean).join("&");
}

async function refreshRequests() {
  const query = wantedRequests();
  const requests = await get(`requests?${query}`);
  // The reader may have typed on, and the answers may come in any order.
  if (query === wantedRequests()) drawRequests(requests, query !== "");
}

async function refresh() {
  const status = await get("status");
  const failed = await get("requests?outcome=failed");
  if (paused) return;
  [latest, failures, receivedAt] = [status, failed, Date.now()];
  showMain(true);
  document.querySelector("main").classList.remove("stale");
  // Drawing would drop a selection that is about to be copied.
  if (!getSelection().isCollapsed) return showLink("notice", "Paused while text is selected");
  showLink("good", "Live");
  draw();
  await refreshRequests();
}

async function poll() {
  clearTimeout(timer);
  try {
    if (!paused && !document.hidden) await refresh();
  } catch (error) {
    // Polling stops until a token is given.
    if (error instanceof TokenNeeded) return askForToken(sessionStorage.getItem(tokenItem) !== null);
    const age = latest ? `; showing the state of ${span((Date.now() - receivedAt) / 1000)} ago` : "";
    showLink("warning", `The service does not answer (${error.message})${age}`);
    document.querySelector("main").classList.add("stale");
  }
  clearTimeout(timer);
  timer = setTimeout(poll, pollIntervalMs);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  // A header cannot carry other characters.
  if (!/^[ -~]+$/.test(token)) return askForToken(true);
  sessionStorage.setItem(tokenItem, token);
  poll();
});

byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.setAttribute("aria-pressed", paused);
  if (paused) showLink("notice", "Paused");
  poll();
});

byId("workers").addEventListener("click", ({ target }) => {
  if (!target.matches("th button")) return;
  const title = target.textContent;
  order = { title, descending: title === order.title ? !order.descending : title !== "Worker" && title !== "Model" };
  draw();
  document.querySelector("th[aria-sort] button").focus();
});

for (const type of ["pointermove", "pointerleave"]) {
  byId("rates").addEventListener(type, (event) => {
    pointerX = type === "pointermove" ? event.clientX - byId("rates").getBoundingClientRect().left : null;
    drawRates(latest, pointerX);
  });
}

// A search works while the page is paused too. If it fails, the next poll says why.
for (const id of ["search", "failed-only"]) byId(id).addEventListener("input", () => refreshRequests().catch(() => {}));
byId("filter").addEventListener("input", draw);
addEventListener("resize", draw);
document.addEventListener("visibilitychange", poll);
poll();
