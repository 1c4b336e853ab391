// Converts between the addon's JSON and JavaScript's conventions, and checks options.

import { constants } from "node:os";
import { unwrapValue } from "./errors.mjs";

/** @import native from "./native.mjs" */

/**
 * Parses the JSON that a call to the addon returned, with every key in camel case.
 * @template T
 * @param {string | native.Failure} json
 * @returns {T}
 */
export function parseRecord(json) {
  return /** @type {T} */ (convertKeys(JSON.parse(unwrapValue(json))));
}

/**
 * @param {unknown} value
 * @returns {unknown}
 */
function convertKeys(value) {
  if (Array.isArray(value)) return value.map(convertKeys);
  if (value === null || typeof value !== "object") return value;
  const toCamelCase = (/** @type {string} */ key) => key.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [toCamelCase(key), convertKeys(item)]));
}

/**
 * Rejects a key of `options` that is not in `knownKeys`, which would otherwise have no effect.
 * @param {object} options
 * @param {string[]} knownKeys
 */
export function checkOptionKeys(options, knownKeys) {
  const unknownKey = Object.keys(options).find((key) => !knownKeys.includes(key));
  if (unknownKey !== undefined) {
    throw new TypeError(`there is no option ${JSON.stringify(unknownKey)}: the options are ${knownKeys.join(", ")}`);
  }
}

/**
 * Rejects a `value` that is defined, but is not a number from `min` to `max`.
 * @param {string} name
 * @param {number | undefined} value
 * @param {number} min
 */
export function checkRange(name, value, min, max = Number.MAX_SAFE_INTEGER) {
  if (value !== undefined && !(typeof value === "number" && value >= min && value <= max)) {
    throw new RangeError(`${name} must be a number from ${min} to ${max}, but is ${value}`);
  }
}

/** @param {NodeJS.Signals | number} signal */
export function getSignalNumber(signal) {
  const number = typeof signal === "number" ? signal : constants.signals[signal];
  if (number === undefined) throw new TypeError(`there is no signal ${JSON.stringify(signal)}`);
  return number;
}

/** @param {string | Uint8Array} data */
export function toBuffer(data) {
  if (typeof data === "string") return Buffer.from(data);
  if (data instanceof Uint8Array) return Buffer.from(data.buffer, data.byteOffset, data.byteLength);
  throw new TypeError(`the data must be a string or a Uint8Array, but has the type ${typeof data}`);
}
