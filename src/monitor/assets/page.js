// Polls status.json and fills the tabs. All that comes from the job is set as text, never as markup.

import { plot } from "./plots.js";
import { bytes, clock, count, percent, seconds } from "./units.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10_000;
const MEASURES = [
  ["End to end", "checkpoint_duration_seconds", seconds],
  ["Synchronous", "checkpoint_synchronous_seconds", seconds],
  ["Asynchronous", "checkpoint_asynchronous_seconds", seconds],
  ["Incremental size", "checkpoint_incremental_bytes", bytes],
  ["Full size", "checkpoint_full_bytes", bytes],
];
// In the order of the server's quantiles.
const QUANTILES = ["Minimum", "p50", "p90", "p95", "p99", "p99.9", "Maximum"];

const byId = (id) => document.getElementById(id);
const powersOfTwo = Array.from({ length: 60 }, (_, power) => 2 ** power);
const plotLatency = plot(byId("latency-plot"), ["End to end", "Synchronous"], seconds);
const plotLog = plot(byId("log-plot"), ["Stored", "To replay"], bytes, powersOfTwo);
let status = null;
let paused = false;

function element(tag, children, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...[children].flat());
  return made;
}

// Leaves alone what has not changed, so that text can be selected.
function fill(id, children) {
  const [target, fresh] = [byId(id), element("div", children)];
  if (target.innerHTML !== fresh.innerHTML) target.replaceChildren(...fresh.childNodes);
}

function list(id, pairs) {
  fill(id, pairs.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
}

function table(id, headings, rows) {
  const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, cell)));
  fill(id, [element("thead", row("th", headings)), element("tbody", rows.map((cells) => row("td", cells)))]);
}

const measuresOf = (record) => MEASURES.map(([label, name, format]) => [label, format(record[name])]);

const TABS = {
  overview({ metrics: m, latest_completed: completed, latest_failed: failed, history, log, configuration }) {
    const tile = (label, value, className) => element("article", [element("h2", label), element("p", value, className)]);
    fill("tiles", [
      tile("Completed", count(m.checkpoints_completed_total)),
      tile("In progress", count(m.checkpoints_pending)),
      tile("Failed", count(m.checkpoints_failed_total), m.checkpoints_failed_total ? "bad" : ""),
      tile("Age of the latest", seconds(completed && m.last_checkpoint_age_seconds)),
      tile("Log to replay", bytes(m.replay_bytes)),
      tile("Estimated restore", seconds(m.estimated_restore_seconds)),
    ]);
    const done = history.filter((record) => record.failure === null);
    plotLatency(done.map((c) => [c.time_ms, c.checkpoint_duration_seconds, c.checkpoint_synchronous_seconds]));
    plotLog(log);
    const heading = (record) => [["ID", record.id], ["Time", clock(record.time_ms)]];
    list("latest-completed", completed ? [...heading(completed), ...measuresOf(completed)] : []);
    list("latest-failed", failed ? [...heading(failed), ["Cause", failed.failure]] : []);
    list("log", [
      ["Uploads", count(m.log_uploads_total)],
      ["Uploaded", bytes(m.log_uploaded_bytes_total)],
      ["Truncated", bytes(m.log_truncated_bytes_total)],
      ["Queued", bytes(m.queued_bytes)],
      ["Hedges", count(m.hedges_total)],
      ["Retries", count(m.retries_total)],
      ["Back-pressure", seconds(m.back_pressure_milliseconds_total / 1000)],
    ]);
    const lookups = m.working_set_hits_total + m.working_set_misses_total;
    list("store", [
      ["Materializations", count(m.materializations_total)],
      ["Snapshot size", bytes(m.snapshot_bytes)],
      ["Uploaded", bytes(m.snapshot_uploaded_bytes_total)],
      ["Objects collected", count(m.collected_objects_total)],
      ["Collector failures", count(m.collector_failures_total)],
      ["Working-set hits", percent(lookups ? m.working_set_hits_total / lookups : null)],
      ["Local disk", bytes(m.local_disk_bytes)],
    ]);
    const { restored } = configuration;
    const progress = [["Progress", percent(m.restore_progress_ratio)], ["Downloaded", bytes(m.downloaded_bytes_total)]];
    list("restore", restored ? [["From", restored], ...progress] : []);
  },

  history({ history }) {
    fill("history-title", `The last ${count(history.length)} checkpoints`);
    const rows = history.toReversed().map((record) => [
      record.id,
      record.failure === null ? element("span", "Completed", "badge good") : element("span", "Failed", "badge bad"),
      clock(record.time_ms),
      ...measuresOf(record).map(([, value]) => value),
      record.failure ?? "",
    ]);
    table("history-table", ["ID", "Status", "Time", ...MEASURES.map(([label]) => label), "Cause of failure"], rows);
  },

  summary({ summary }) {
    fill("summary-title", `Over the last ${count(summary.checkpoint_duration_seconds.count)} completed checkpoints`);
    const row = (label, pick) => [label, ...MEASURES.map(([, name, format]) => format(pick(summary[name])))];
    const rows = QUANTILES.map((label, index) => row(label, (spread) => spread.quantiles[index]));
    table("summary-table", ["", ...MEASURES.map(([label]) => label)], [...rows, row("Average", (spread) => spread.mean)]);
  },

  configuration({ configuration: c, checkpoint_gap_seconds: gap }) {
    list("job", [
      ["Location", c.location],
      ["Generation", count(c.generation)],
      ["This process", `writer ${c.writer}`],
      ["Processes", count(c.writers)],
      ["Key groups", count(c.key_groups)],
      ["Between checkpoints, as measured", seconds(gap || null)],
      ["Version", c.version],
    ]);
    list("options", Object.entries(c.options).map(([name, value]) => [name, String(value ?? "not set")]));
  },
};

function render() {
  const asked = location.hash.slice(1);
  const tab = Object.hasOwn(TABS, asked) ? asked : "overview";
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === `#${tab}`);
  for (const section of document.querySelectorAll("section")) section.hidden = !status || section.dataset.tab !== tab;
  if (!status) return;
  fill("location", status.configuration.location);
  document.title = `${status.configuration.location} · tidelog`;
  TABS[tab](status);
}

function showState(label, trouble) {
  fill("state", label);
  byId("state").className = `badge ${trouble ? "bad" : "good"}`;
  fill("notice", trouble ?? "");
  byId("notice").hidden = !trouble;
}

async function refresh() {
  const response = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 503) return showState("Opening");
  const fresh = await response.json();
  if (paused) return;
  status = fresh;
  const { stopped, metrics } = status;
  if (stopped !== null) showState(metrics.fenced ? "Fenced" : "Stopped", stopped);
  else showState(metrics.restore_progress_ratio < 1 ? "Restoring" : "Running");
}

async function poll() {
  if (!paused && !document.hidden) {
    await refresh().catch(() => showState("Unreachable", "The job does not answer. These are its last figures."));
    render();
  }
  setTimeout(poll, POLL_MS);
}

byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  target.classList.toggle("paused", paused);
});
addEventListener("hashchange", render);
render();
poll();
