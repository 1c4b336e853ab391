//! The files from which build tools, package managers and CI services take commands. A diff marks
//! them, and no rule restricts them.

use std::path::Path;

/// Each applies to a file, or to all that a directory contains.
#[rustfmt::skip]
const BUILD_PATHS: &[&str] = &[
    ".cargo", ".circleci", ".devcontainer", ".githooks", ".github/actions", ".github/workflows",
    ".gitlab-ci.yml", ".husky", ".mise.toml", ".mvn", ".npmrc", ".pnpmfile.cjs",
    ".pre-commit-config.yaml", ".yarn/plugins", ".yarn/releases", ".yarnrc.yml", "binding.gyp",
    "build.gradle", "build.gradle.kts", "build.ninja", "build.rs", "build.sbt", "build.zig",
    "BUILD.bazel", "Cargo.toml", "CMakeLists.txt", "composer.json", "configure", "configure.ac",
    "conftest.py", "Dockerfile", "flake.nix", "Gemfile", "GNUmakefile", "gradle/wrapper", "gradlew",
    "Jenkinsfile", "justfile", "Justfile", "lefthook.yml", "makefile", "Makefile", "Makefile.am",
    "meson.build", "mise.toml", "mix.exs", "mvnw", "noxfile.py", "package.json", "pom.xml",
    "pyproject.toml", "Rakefile", "rust-toolchain", "rust-toolchain.toml", "settings.gradle",
    "settings.gradle.kts", "setup.py", "shell.nix", "sitecustomize.py", "Taskfile.yml", "tox.ini",
];
const BUILD_EXTENSIONS: [&str; 6] = ["bzl", "cmake", "csproj", "gemspec", "mk", "pth"];

/// Whether the file `path`, which is relative to a write grant, is one of them.
pub fn is_build_file(path: &Path) -> bool {
    let is_listed = |ancestor: &Path| {
        let name = ancestor.file_name().and_then(|name| name.to_str());
        name.is_some_and(|name| {
            BUILD_PATHS.iter().any(|listed| listed.ends_with(name) && ancestor.ends_with(listed))
        })
    };
    path.extension()
        .is_some_and(|extension| BUILD_EXTENSIONS.iter().any(|listed| extension == *listed))
        || path.ancestors().any(is_listed)
}
