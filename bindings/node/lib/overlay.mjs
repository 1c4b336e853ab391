import { unwrapValue } from "./errors.mjs";
import native from "./native.mjs";
import { checkOptionKeys, parseRecord } from "./records.mjs";

/** @import { ApplyOptions, Change, OverlayInfo } from "./types.mjs" */

/** The changes that sandboxes with the rule `overlay` made to their write grants. */
export class Overlay {
  #handle;

  /**
   * Refers to the overlay `name`, without checking that it exists.
   * @param {string} name
   */
  constructor(name) {
    this.#handle = new native.Overlay(name);
    /** @readonly */
    this.name = name;
  }

  /**
   * Creates an empty overlay unless it exists, so that a snapshot can precede the first command.
   * @param {string} name
   */
  static async create(name) {
    const overlay = new Overlay(name);
    unwrapValue(await overlay.#handle.create());
    return overlay;
  }

  /** @returns {Promise<OverlayInfo[]>} */
  static async list() {
    return parseRecord(await native.listOverlays());
  }

  /** @returns {Promise<OverlayInfo>} */
  async getInfo() {
    return parseRecord(await this.#handle.getInfo());
  }

  /** @returns {Promise<Change[]>} */
  async diff() {
    return parseRecord(await this.#handle.diff());
  }

  /**
   * Returns a patch for `git apply`, of `paths` or of every change.
   * @param {string[]} [paths]
   */
  async createPatch(paths) {
    return unwrapValue(await this.#handle.createPatch(paths));
  }

  /**
   * Writes changes to the host and returns them, or rejects with a `ConflictError`.
   * @param {ApplyOptions} options
   * @returns {Promise<Change[]>}
   */
  async apply(options = {}) {
    checkOptionKeys(options, ["paths", "exclude", "allow", "force"]);
    // For the library, an empty list selects every change.
    if (options.paths?.length === 0) return [];
    return parseRecord(await this.#handle.apply(options));
  }

  /** Reverses the last `apply`. */
  async undo({ force = false } = {}) {
    unwrapValue(await this.#handle.undo(force));
  }

  /** @param {string} tag */
  async snapshot(tag) {
    unwrapValue(await this.#handle.snapshot(tag));
  }

  /** @param {string} tag */
  async restore(tag) {
    unwrapValue(await this.#handle.restore(tag));
  }

  /** @param {string} tag */
  async removeSnapshot(tag) {
    unwrapValue(await this.#handle.removeSnapshot(tag));
  }

  /** @param {string} newName */
  async fork(newName) {
    unwrapValue(await this.#handle.fork(newName));
    return new Overlay(newName);
  }

  async discard() {
    unwrapValue(await this.#handle.discard());
  }
}
