// Live plots over time, in the page's colours.

const HEIGHT = 210;
const COLOURS = ["--first", "--second"];
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

// Returns a function that takes rows of [milliseconds, first series, second series].
export function plot(holder, labels, format, steps) {
  const axis = { stroke: () => colour("--faint"), grid: { stroke: () => colour("--line"), width: 1 }, ticks: { show: false } };
  const series = COLOURS.map((name, index) => ({
    label: labels[index],
    stroke: () => colour(name),
    fill: index === 0 ? () => `${colour(name)}22` : undefined,
    width: 1.5,
    points: { show: false },
    value: (_, value) => format(value),
  }));
  const time = "{HH}:{mm}:{ss}";
  const options = {
    width: holder.clientWidth,
    height: HEIGHT,
    ms: 1,
    cursor: { drag: { x: false }, y: false },
    legend: { markers: { stroke: (_, index) => `var(${COLOURS[index - 1]})`, fill: () => null } },
    scales: { y: { range: (_, __, most) => [0, most * 1.1 || 1] } },
    axes: [
      { ...axis, size: 30, space: 90, values: time },
      { ...axis, size: 68, incrs: steps, values: (_, ticks) => ticks.map(format) },
    ],
    series: [{ value: time }, ...series],
  };
  const chart = new uPlot(options, [[], [], []], holder);
  new ResizeObserver(() => holder.clientWidth && chart.setSize({ width: holder.clientWidth, height: HEIGHT })).observe(holder);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => chart.redraw());
  return (rows) => chart.setData([0, 1, 2].map((column) => rows.map((row) => row[column])));
}
