/// <reference lib="esnext.disposable" preserve="true" />

import { buildCommandSpec, COMMAND_OPTION_KEYS, runCommand } from "./command.mjs";
import { DetachedCommand } from "./detached.mjs";
import { RefusedError, unwrapValue } from "./errors.mjs";
import { Files } from "./files.mjs";
import native from "./native.mjs";
import { spawnCommand } from "./process.mjs";
import { checkOptionKeys, checkRange, parseRecord } from "./records.mjs";

/** @import { Command, CommandOptions, DetachedInfo, PublishedPort, RunOptions, SessionInfo, SpawnOptions } from "./types.mjs" */

/** Keeps the garbage collector from dropping a handle, which would terminate its session. */
const ownedHandles = new Set();

/** A sandbox that keeps its files, loopback network and background processes between commands. */
export class Session {
  #handle;
  /** @type {Promise<void> | undefined} */
  #stopped;

  /**
   * Use `Sandbox.start` or `Session.connect` instead.
   * @param {string} name
   * @param {native.Session} handle
   * @param {boolean} isOwned
   */
  constructor(name, handle, isOwned) {
    this.#handle = handle;
    /** @readonly */
    this.name = name;
    /** @readonly */
    this.files = new Files(handle.getFiles());
    if (isOwned) ownedHandles.add(handle);
  }

  /**
   * Returns this user's session `name`. If there is none, the first call on it fails.
   * @param {string} name
   */
  static connect(name) {
    return new Session(name, native.openSession(name), false);
  }

  /** @returns {Promise<SessionInfo[]>} */
  static async list() {
    return parseRecord(await native.listSessions());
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
   * Starts a command whose output goes to a bounded log in the session.
   * @param {Command} command
   * @param {CommandOptions} options
   */
  async runDetached(command, options = {}) {
    checkOptionKeys(options, COMMAND_OPTION_KEYS);
    const spec = buildCommandSpec(command, options, false);
    return new DetachedCommand(unwrapValue(await this.#handle.spawnDetached(spec)));
  }

  /** @param {number} id */
  getDetached(id) {
    return new DetachedCommand(this.#handle.getDetached(id));
  }

  /** @returns {Promise<DetachedInfo[]>} */
  async listDetached() {
    return parseRecord(await this.#handle.listDetached());
  }

  /**
   * Adds network rules. The session needs a network rule already, or `allowAdditions`.
   * @param {string[]} rules
   */
  async allowHosts(...rules) {
    for (const rule of rules) unwrapValue(await this.#handle.addNet(rule));
  }

  /**
   * Publishes `port` on the host's loopback, and returns the port there. By default that is any free one.
   * @param {number} port
   * @param {{ hostPort?: number, allUsers?: boolean }} options
   */
  async publishPort(port, options = {}) {
    checkOptionKeys(options, ["hostPort", "allUsers"]);
    checkRange("port", port, 1, 65535);
    checkRange("hostPort", options.hostPort, 0, 65535);
    return unwrapValue(await this.#handle.addPort(port, options.hostPort ?? 0, options.allUsers ?? false));
  }

  /** @returns {Promise<PublishedPort[]>} */
  async listPorts() {
    return parseRecord(await this.#handle.listPorts());
  }

  async isRunning() {
    return unwrapValue(await this.#handle.isRunning());
  }

  /** Terminates the session and its processes. It succeeds if the session has already terminated. */
  stop() {
    this.#stopped ??= this.#handle
      .stop()
      .then(unwrapValue)
      .catch((error) => {
        if (error instanceof RefusedError && error.code === "session-gone") return;
        this.#stopped = undefined;
        throw error;
      })
      .finally(() => ownedHandles.delete(this.#handle));
    return this.#stopped;
  }

  [Symbol.asyncDispose]() {
    return this.stop();
  }
}
