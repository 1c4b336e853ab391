import { unwrapValue } from "./errors.mjs";
import { parseRecord } from "./records.mjs";

/** @import native from "./native.mjs" */
/** @import { Report } from "./types.mjs" */

/** A command that has exited. A failure or a timeout is a result too. */
export class Result {
  #handle;

  /** @param {native.Process} handle */
  constructor(handle) {
    const output = unwrapValue(handle.takeOutput());
    this.#handle = handle;
    /** @type {Report} */
    this.report = parseRecord(output.report);
    /** As for `ravelin run`. Only `outcome` distinguishes a timeout from a command's own 124. */
    this.exitCode = this.report.code;
    this.outcome = this.report.outcome;
    this.denials = this.report.denials ?? [];
    this.stdoutBytes = output.stdout;
    this.stderrBytes = output.stderr;
    /** Standard output, decoded as UTF-8. */
    this.stdout = output.stdout.toString();
    this.stderr = output.stderr.toString();
    /** Whether standard output exceeded `maxOutput`. */
    this.stdoutTruncated = output.stdoutTruncated;
    this.stderrTruncated = output.stderrTruncated;
  }

  /** Returns the ways in which the sandbox may have caused a failure, as lines for a model. */
  async explain() {
    return unwrapValue(await this.#handle.explainFailure());
  }
}
