// Clicks through the page of a real job, and checks it against what `tidelog inspect` finds in
// storage. Then checks the report of `tidelog tune` against its JSON. Run it with scripts/browser-test.

const assert = require("node:assert/strict");
const { execFileSync, spawn, spawnSync } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const readline = require("node:readline");
const { test } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const { CHROMIUM, TIDELOG, SCREENSHOTS } = process.env;
// Only turns a hang into a failure.
const TIMEOUT_MS = 120_000;
const UNITS = { B: 1, KiB: 2 ** 10, MiB: 2 ** 20, ns: 1e-9, us: 1e-6, µs: 1e-6, ms: 1e-3, s: 1, m: 60, min: 60 };

// Reads "1.5 KiB" from the page, and "1ms 200us" from `inspect`.
const parse = (text) => [...text.matchAll(/([\d.]+) ?([a-zµ]+)/gi)].reduce((sum, [, n, unit]) => sum + n * UNITS[unit], 0);

// The page shows three digits, and storage has whole microseconds.
function assertShows(text, value) {
  assert.ok(Math.abs(parse(text) - value) <= value * 0.006 + 1e-6, `${text} for ${value}`);
}

async function until(condition) {
  for (const began = Date.now(); !(await condition()); await sleep(100)) {
    assert.ok(Date.now() - began < TIMEOUT_MS, `never: ${condition}`);
  }
}

const launch = () => chromium.launch({ executablePath: CHROMIUM, args: ["--disable-quic"] });

// Opens `url`. What goes wrong there, and any request beyond it, ends up in `problems`.
async function visit(browser, url) {
  const page = await browser.newPage({ viewport: { width: 1280, height: 960 } });
  page.setDefaultTimeout(TIMEOUT_MS);
  const problems = [];
  page.on("pageerror", (error) => problems.push(error.message));
  page.on("console", (message) => /Content Security/.test(message.text()) && problems.push(message.text()));
  page.on("request", (request) => request.url().startsWith(url) || problems.push(request.url()));
  await page.goto(url.href);
  return { page, problems };
}

test("the monitoring page", async (t) => {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), "tidelog-page-"));
  const [input, location] = ["input.txt", '<img src=x> "job"'].map((name) => path.join(folder, name));
  fs.writeFileSync(input, Array.from({ length: 2e6 }, (_, n) => `w${(n * 7919) % 20011}`).join(" "));
  const flags = "--rate 2000 --interval 200ms --materialize-interval 3s --memory 64MiB".split(" ");
  const runOn = (address) => ["run", input, "--checkpoints", location, ...flags, "--ui", address];
  const inspect = () => JSON.parse(execFileSync(TIDELOG, ["inspect", location, "--json"]));
  const jobs = [];
  async function start(address) {
    const job = spawn(TIDELOG, runOn(address), { env: { ...process.env, TMPDIR: folder } });
    jobs.push({ job, ended: once(job, "exit") });
    for await (const line of readline.createInterface(job.stderr)) {
      const url = line.match(/http:\S+/);
      if (url) return new URL(url[0]);
    }
    assert.fail("it named no address");
  }
  async function crash() {
    for (const { job, ended } of jobs.splice(0)) {
      job.kill("SIGKILL");
      await ended;
    }
  }
  const browser = await launch();
  t.after(async () => {
    await Promise.all([browser.close(), crash()]);
    fs.rmSync(folder, { recursive: true });
  });

  const url = await start("0");
  await until(async () => (await fetch(`${url}metrics`)).ok);
  const { page, problems } = await visit(browser, url);

  const field = (list, name) => page.locator(`#${list} dt:text-is("${name}") + dd`).innerText();
  const tile = async (name) => Number(await page.locator(`#tiles h2:text-is("${name}") + p`).innerText());
  const rows = (id) => page.$$eval(`#${id} tbody tr`, (all) => all.map((row) => [...row.cells].map((cell) => cell.innerText)));
  const stateIs = (state) => page.locator(`#state:text-is("${state}")`).waitFor();
  async function open(tab) {
    await page.getByRole("link", { name: tab }).click();
    await page.locator(`section[data-tab=${tab.toLowerCase()}]`).waitFor();
    assert.equal(await page.locator("section:visible").count(), 1);
    for (const colorScheme of SCREENSHOTS ? ["dark", "light"] : []) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: path.join(SCREENSHOTS, `${tab}-${colorScheme}.png`) });
    }
  }

  await t.test("a bad address or a taken port does not fence the running job", () => {
    assert.equal(spawnSync(TIDELOG, runOn("nowhere")).status, 2);
    assert.equal(spawnSync(TIDELOG, runOn(url.port)).status, 1);
    assert.equal(inspect().job.generation, 1);
  });

  await until(async () => (await field("store", "Materializations")) >= 3 && parse(await field("log", "Truncated")) > 0);
  await until(async () => (await tile("Completed")) > 10);
  // The page stands still from here, just after the records that storage has now.
  const stored = inspect().job.history.filter((record) => record.failure === null);
  await until(async () => (await field("latest-completed", "ID")) > stored.at(-1).id);
  await page.getByRole("button", { name: "Pause" }).click();
  const completed = await tile("Completed");
  let history;

  await t.test("Overview counts checkpoints, and plots them", async () => {
    await open("Overview");
    await stateIs("Running");
    assert.equal(completed, Number(await field("latest-completed", "ID")));
    assert.equal(await tile("Failed"), 0);
    for (const id of ["latency-plot", "log-plot"]) {
      await page.hover(`#${id} .u-over`);
      await until(async () => parse(await page.locator(`#${id} .u-value`).nth(1).innerText()) > 0);
    }
  });

  await t.test("History has the figures that are in storage", async () => {
    await open("History");
    history = await rows("history-table");
    assert.deepEqual(history.map(([id]) => Number(id)), Array.from({ length: completed }, (_, n) => completed - n));
    assert.equal(stored.length, 10);
    for (const record of stored) {
      const [, state, , ...shown] = history.find(([id]) => Number(id) === record.id);
      assert.equal(state, "Completed");
      const times = [record.duration, record.synchronous, record.asynchronous].map(parse);
      [...times, record.incremental_bytes, record.full_bytes].forEach((value, column) => assertShows(shown[column], value));
    }
  });

  await t.test("Summary has the percentiles of that history", async () => {
    await open("Summary");
    const summary = Object.fromEntries((await rows("summary-table")).map(([label, ...cells]) => [label, cells]));
    for (let column = 0; column < 5; column++) {
      const values = history.map((row) => parse(row[3 + column])).sort((a, b) => a - b);
      const ranks = { Minimum: 1, p50: Math.ceil(completed / 2), p90: Math.ceil(completed * 0.9), "p99.9": completed, Maximum: completed };
      for (const [label, rank] of Object.entries(ranks)) assertShows(summary[label][column], values[rank - 1]);
    }
  });

  await t.test("Configuration has the flags, and the location as text", async () => {
    await open("Configuration");
    assert.equal(await field("job", "Location"), location);
    assert.equal(await page.locator("img").count(), 0);
    assert.equal(Number(await field("job", "Key groups")), inspect().key_groups);
    assert.equal(await field("options", "materialize_interval"), "3s");
    assertShows(await field("options", "memory"), 64 * 2 ** 20);
  });

  await t.test("it shows a crash, and the restore after it", async () => {
    await page.getByRole("button", { name: "Resume" }).click();
    await crash();
    await stateIs("Unreachable");
    const newest = inspect().checkpoints.at(-1).name.id;
    await start(url.port);
    await stateIs("Running");
    await page.getByRole("link", { name: "Overview" }).click();
    assert.equal(await field("restore", "From"), `checkpoint ${newest} of generation 1`);
    await until(async () => (await field("restore", "Progress")) === "100%");
  });

  await t.test("no script failed, and nothing came from elsewhere", () => assert.deepEqual(problems, []));
});

test("the tuning report has the figures of its sweep", async (t) => {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), "tidelog-report-"));
  const report = path.join(folder, "report.html");
  const browser = await launch();
  t.after(async () => {
    await browser.close();
    fs.rmSync(folder, { recursive: true });
  });
  const flags = "--keys 2000 --rate 2000 --storage disk --interval 150ms --warmup 0s --duration 2s --json".split(" ");
  const advice = JSON.parse(execFileSync(TIDELOG, ["tune", ...flags, "--report", report]));
  const { page, problems } = await visit(browser, pathToFileURL(report));

  const rows = await page.$$eval(".wide tr:has(td)", (all) => all.map((row) => [...row.cells].map((cell) => cell.innerText)));
  assert.equal(rows.length, advice.intervals.length);
  advice.intervals.forEach((figures, index) => {
    const [interval, , , restore, predicted] = rows[index];
    const assertSeconds = (text, ms) => assert.ok(Math.abs(parse(text) - ms / 1000) <= 0.0051, `${text} for ${ms} ms`);
    assertShows(interval, figures.materialize_interval_s);
    assertSeconds(predicted, figures.predicted_restore_ms);
    if (figures.measured) assertSeconds(restore, figures.restore_ms);
  });
  assert.ok(advice.intervals[0].measured);
  assertShows(await page.locator("tr.chosen td").first().innerText(), advice.materialize_interval_s);
  assert.equal(await page.locator("#configuration").innerText(), advice.configuration);
  assert.equal(await page.locator("#plots canvas").count(), 4);
  if (SCREENSHOTS) await page.screenshot({ path: path.join(SCREENSHOTS, "Tune.png"), fullPage: true });
  assert.deepEqual(problems, []);
});
