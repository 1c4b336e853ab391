import { randomUUID } from "node:crypto";
import { runCommand } from "./command.mjs";
import { unwrapValue } from "./errors.mjs";
import native from "./native.mjs";
import { spawnCommand } from "./process.mjs";
import { checkOptionKeys, checkRange } from "./records.mjs";
import { Session } from "./session.mjs";

/** @import { Command, Rules, RunOptions, SpawnOptions, StartOptions } from "./types.mjs" */

const JSON_TYPES = ["Array", "Boolean", "Null", "Number", "Object", "String", "Undefined"];

/**
 * Returns `rules` as JSON with the keys of a configuration file, which the library validates.
 * @param {Rules} rules
 */
function serializeRules(rules) {
  const entries = Object.entries(rules).map(([key, value]) => {
    if (key === "timeout" || key === "idle") throw new TypeError(`there is no rule "${key}": use ${key}Ms`);
    if ((key === "timeoutMs" || key === "idleMs") && value !== undefined) {
      checkRange(key, value, 1);
      return [key.slice(0, -2), `${Math.ceil(value)}ms`];
    }
    // JSON would turn these into null, which removes the rule.
    if (typeof value === "number") checkRange(key, value, 0);
    // JSON would omit a function, and turn a Set, a Map, an iterator or a promise into an empty object.
    const type = Object.prototype.toString.call(value).slice("[object ".length, -1);
    if (!JSON_TYPES.includes(type)) throw new TypeError(`the rule "${key}" cannot have a value of type ${type}`);
    return [key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`), value];
  });
  return JSON.stringify(Object.fromEntries(entries));
}

/** A set of rules. Each command and each session gets a new sandbox that follows them. */
export class Sandbox {
  #handle;

  /** @param {Rules} rules */
  constructor(rules = {}) {
    this.#handle = unwrapValue(native.createSandbox(serializeRules(rules)));
  }

  /**
   * Reads the rules from a file, as `ravelin run --config` does.
   * @param {string} path
   */
  static fromConfigFile(path) {
    const sandbox = new Sandbox();
    sandbox.#handle = unwrapValue(native.loadSandbox(path));
    return sandbox;
  }

  /**
   * Runs a command to its exit.
   * @param {Command} command
   * @param {RunOptions} options
   */
  run(command, options = {}) {
    return runCommand(this.#handle, command, options);
  }

  /**
   * Starts a command with streams.
   * @param {Command} command
   * @param {SpawnOptions} options
   */
  spawn(command, options = {}) {
    return spawnCommand(this.#handle, command, options);
  }

  /**
   * Starts a session. Unless it is detached, it terminates when this process exits.
   * @param {StartOptions} options
   */
  async start(options = {}) {
    if (typeof options !== "object") throw new TypeError("start takes an object: write start({ name })");
    checkOptionKeys(options, ["name", "detached"]);
    const { name = `node-${randomUUID().slice(-12)}`, detached = false } = options;
    return new Session(name, unwrapValue(await this.#handle.startSession(name, detached)), !detached);
  }
}
