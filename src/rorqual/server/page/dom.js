// Everything from the server goes in through textContent or append, so it stays text.

export const $ = (selector, within = document) => within.querySelector(selector);

export const fromTemplate = (name) =>
  $(`#${name}-template`).content.firstElementChild.cloneNode(true);

export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

export const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
