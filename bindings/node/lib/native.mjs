// Loads the addon, and points it at the programs that the package carries.

import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";

const addon = createRequire(import.meta.url)("../native/ravelin.node");
addon.setProgramDirectory(fileURLToPath(new URL("../native", import.meta.url)));

export default addon;
