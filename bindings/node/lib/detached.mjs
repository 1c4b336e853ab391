import { unwrapValue } from "./errors.mjs";
import native from "./native.mjs";
import { checkRange, getSignalNumber, parseRecord } from "./records.mjs";

/** @import { AbortOptions, LogChunk, Report } from "./types.mjs" */

/**
 * Runs a wait that `signal` interrupts.
 * @template T
 * @param {AbortSignal | undefined} signal
 * @param {(cancellation: native.Cancellation) => Promise<T>} wait
 */
async function waitUnlessAborted(signal, wait) {
  signal?.throwIfAborted();
  const cancellation = new native.Cancellation();
  const cancel = () => cancellation.cancel();
  signal?.addEventListener("abort", cancel);
  const value = await wait(cancellation).finally(() => signal?.removeEventListener("abort", cancel));
  signal?.throwIfAborted();
  return value;
}

/** A command that runs in a session with no client attached. Aborting a wait does not kill it. */
export class DetachedCommand {
  #handle;

  /** @param {native.DetachedCommand} handle */
  constructor(handle) {
    this.#handle = handle;
    /** @readonly */
    this.id = handle.getId();
  }

  /** Returns the output from `offset` that the log has now. */
  async readLogs(offset = 0) {
    checkRange("offset", offset, 0);
    return unwrapValue(await this.#handle.readLog(offset));
  }

  /**
   * Yields the output from `offset` until the command exits.
   * @param {AbortOptions & { offset?: number }} options
   * @returns {AsyncGenerator<LogChunk, void>}
   */
  async *followLogs({ offset = 0, signal } = {}) {
    checkRange("offset", offset, 0);
    for (;;) {
      const chunk = unwrapValue(
        await waitUnlessAborted(signal, (cancellation) => this.#handle.followLog(offset, cancellation)),
      );
      yield chunk;
      if (chunk.isComplete) return;
      offset = chunk.nextOffset;
    }
  }

  /**
   * @param {AbortOptions} options
   * @returns {Promise<Report>}
   */
  async wait({ signal } = {}) {
    return parseRecord(await waitUnlessAborted(signal, (cancellation) => this.#handle.wait(cancellation)));
  }

  /**
   * Sends a signal. `SIGKILL` also kills the command's descendants.
   * @param {NodeJS.Signals | number} signal
   */
  async kill(signal = "SIGKILL") {
    unwrapValue(await this.#handle.sendSignal(getSignalNumber(signal)));
  }
}
