import { Readable, Writable } from "node:stream";
import { buildCommandSpec, checkTerminalSize, dispatchEvents, SPAWN_OPTION_KEYS } from "./command.mjs";
import { unwrapValue } from "./errors.mjs";
import { checkOptionKeys, getSignalNumber } from "./records.mjs";

/** @import native from "./native.mjs" */
/** @import { Command, SpawnOptions, TerminalSize } from "./types.mjs" */

/** How much output a stream buffers before the command has to wait for a reader. */
const HIGH_WATER_MARK = 1 << 20;

/** A running command. It keeps the event loop alive until it exits. */
export class Process {
  #handle;
  #result;
  /** @type {Partial<Record<"stdout" | "stderr" | "stdin", (value?: undefined) => void>>} */
  #resumeCallbacks = {};

  /**
   * @param {native.Process} handle
   * @param {SpawnOptions} options
   */
  constructor(handle, { stdin, pty, signal }) {
    this.#handle = handle;
    /** Standard output, or the terminal's output. */
    this.stdout = this.#createOutputStream("stdout");
    this.stderr = this.#createOutputStream("stderr");
    /** `null` without the option `stdin` or `pty`. Input after the exit is discarded. */
    this.stdin = stdin || pty ? this.#createInputStream() : null;
    this.#result = dispatchEvents(handle, signal, (event) => this.#handleEvent(event));
    this.#result.then(
      () => this.#closeStreams(),
      (error) => this.#closeStreams(error),
    );
  }

  /** Waits for the exit. A stream that has no reader by then is drained into the result alone. */
  wait() {
    for (const stream of [this.stdout, this.stderr]) {
      if (stream.readableFlowing === null) stream.resume();
    }
    return this.#result;
  }

  /**
   * Sends a signal. `SIGKILL` also kills the command's descendants.
   * @param {NodeJS.Signals | number} signal
   */
  kill(signal = "SIGKILL") {
    unwrapValue(this.#handle.sendSignal(getSignalNumber(signal)));
  }

  /** @param {TerminalSize} size */
  resize(size) {
    checkTerminalSize(size);
    unwrapValue(this.#handle.resize(size));
  }

  /** @param {"stdout" | "stderr" | "stdin"} name */
  #resume(name) {
    const callback = this.#resumeCallbacks[name];
    this.#resumeCallbacks[name] = undefined;
    callback?.();
  }

  /** @param {"stdout" | "stderr"} name */
  #createOutputStream(name) {
    const resume = () => this.#resume(name);
    // `wait` reports a failure too, so a stream that nobody reads must not throw it.
    return new Readable({ highWaterMark: HIGH_WATER_MARK, read: resume }).on("close", resume).on("error", () => {});
  }

  #createInputStream() {
    return new Writable({
      write: (chunk, _encoding, callback) => {
        try {
          if (unwrapValue(this.#handle.writeInput(chunk))) process.nextTick(callback);
          else this.#resumeCallbacks.stdin = callback;
        } catch (error) {
          callback(/** @type {Error} */ (error));
        }
      },
    }).on("close", () => this.#handle.closeInput());
  }

  /** @param {native.ProcessEvent} event */
  #handleEvent(event) {
    if (event.name === "drain") this.#resume("stdin");
    if (!("data" in event)) return undefined;
    const stream = this[event.name];
    if (stream.destroyed || stream.push(event.data)) return undefined;
    return new Promise((resolve) => {
      this.#resumeCallbacks[event.name] = resolve;
    });
  }

  /** @param {Error} [error] */
  #closeStreams(error) {
    this.#resume("stdin");
    for (const stream of [this.stdout, this.stderr]) {
      if (error) stream.destroy(error);
      else stream.push(null);
    }
  }
}

/**
 * @param {native.Launcher} launcher
 * @param {Command} command
 * @param {SpawnOptions} options
 */
export async function spawnCommand(launcher, command, options) {
  checkOptionKeys(options, SPAWN_OPTION_KEYS);
  options.signal?.throwIfAborted();
  const spec = buildCommandSpec(command, options, options.stdin ?? false);
  return new Process(unwrapValue(await launcher.startProcess(spec)), options);
}
