// The caller's image cache. The rule `image` fills it on first use too.

import { unwrapValue } from "./errors.mjs";
import native from "./native.mjs";
import { parseRecord } from "./records.mjs";

/** @import { ImageInfo } from "./types.mjs" */

/**
 * @param {string} reference
 * @returns {Promise<ImageInfo>}
 */
export async function pullImage(reference) {
  return parseRecord(await native.pullImage(reference));
}

/**
 * Imports an OCI layout or an archive.
 * @param {string} path
 * @param {string} [name]
 * @returns {Promise<ImageInfo>}
 */
export async function importImage(path, name) {
  return parseRecord(await native.importImage(path, name));
}

/** @returns {Promise<ImageInfo[]>} */
export async function listImages() {
  return parseRecord(await native.listImages());
}

/** @param {string} name */
export async function removeImage(name) {
  unwrapValue(await native.removeImage(name));
}
