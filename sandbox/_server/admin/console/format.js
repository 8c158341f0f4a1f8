// Numbers and times, as people read them.

const UNKNOWN = "–";
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const TIME_UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

export function number(value) {
  const digits = value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return (Math.round(value * 1000) / 1000).toLocaleString("en", digits);
}

export function bytes(value) {
  if (value === null) return UNKNOWN;
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), BYTE_UNITS.length - 1);
  return `${number(value / 1024 ** power)} ${BYTE_UNITS[power]}`;
}

// As in `top`, 100% is one core.
export function percent(cores) {
  return cores === null ? UNKNOWN : `${Math.round(cores * 100)}%`;
}

export function count(amount, one, several = `${one}s`) {
  return `${number(amount)} ${amount === 1 ? one : several}`;
}

export function age(time) {
  const seconds = Math.max((Date.now() - Date.parse(time)) / 1000, 0);
  const [unit, size] = TIME_UNITS.find(([, size]) => seconds >= size) ?? TIME_UNITS.at(-1);
  return `${Math.floor(seconds / size)} ${unit}`;
}

export function clock(time) {
  return new Date(time).toLocaleTimeString([], { timeStyle: "medium" });
}

export function date(time) {
  return new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}
