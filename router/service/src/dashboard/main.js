
// Polls GET /status, and keeps what the reader chose: the token, the filter, the order and the pause.

const pollIntervalMs = 2000;
const pollTimeoutMs = 10000;
const tokenItem = "kvatlas-token";

let latest = null;
let receivedAt = 0;
let order = { title: "State", descending: true };
let pointerX = null;
let paused = false;
let timer = null;

function draw() {
  if (!latest) return;
  const sources = sourcesOf(latest);
  drawAbout(latest);
  drawTiles(latest, sources);
  drawProblems(latest);
  drawRates(latest, pointerX);
  drawSplit(latest.recent_traffic);
  drawModels(latest);
  drawWorkers(sources, byId("filter").value, order);
  drawDecisions(latest);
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
const parseStatus = (text) => JSON.parse(text.replace(/([{,]"worker_id":)(-?\d+)/g, '$1"$2"'));

/** False if the service wants a token, so that polling must stop. */
async function refresh() {
  const token = sessionStorage.getItem(tokenItem);
  // The path is relative, so the page also works under a reverse proxy's prefix.
  const reply = await fetch("status", {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(pollTimeoutMs),
  });
  if (reply.status === 401 || reply.status === 403) {
    askForToken(token !== null);
    return false;
  }
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  const status = parseStatus(await reply.text());
  if (paused) return true;
  [latest, receivedAt] = [status, Date.now()];
  showMain(true);
  document.querySelector("main").classList.remove("stale");
  showLink("good", "Live");
  // Drawing would drop a selection that is about to be copied.
  if (getSelection().isCollapsed) draw();
  return true;
}

async function poll() {
  clearTimeout(timer);
  try {
    if (!paused && !document.hidden && !(await refresh())) return;
  } catch (error) {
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

byId("filter").addEventListener("input", draw);
addEventListener("resize", draw);
document.addEventListener("visibilitychange", poll);
poll();
