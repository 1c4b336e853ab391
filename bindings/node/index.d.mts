// `build` generates the declarations in types/ from the JSDoc in lib/.

export * from "./types/index.mjs";
export type * from "./types/types.mjs";
