// Figures as text: three digits and a unit.

const digits = (number) => String(number >= 1000 ? Math.round(number) : Number(number.toPrecision(3)));
const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((number) => number.toLocaleString("en"));
export const percent = orDash((ratio) => `${Math.floor(ratio * 1000) / 10}%`);
export const clock = orDash((ms) => new Date(ms).toLocaleTimeString("en-GB"));

export const bytes = orDash((size) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 5);
  return `${digits(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
});

export const seconds = orDash((time) => {
  if (time === 0) return "0 s";
  const units = [[3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [size, unit] = units.find(([size]) => time >= size) ?? units.at(-1);
  return `${digits(time / size)} ${unit}`;
});
