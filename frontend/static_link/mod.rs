//! Links one program of a package statically, from a build script. Cargo's `crt-static` applies to
//! a whole build, and libtss2 must stay shared.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// Linker scripts that shadow the shared libraries that rustc requests.
const LINKER_SCRIPTS: [(&str, &str); 3] = [
    ("libc.so", "GROUP(-l:libc.a -l:libgcc.a -l:libgcc_eh.a)"),
    ("libgcc_s.so", "INPUT(-l:libgcc_eh.a)"),
    ("libm.so", "INPUT(-l:libm.a)"),
];

const RESOLVER_SOURCE: (&str, &str) = ("resolver.c", include_str!("resolver.c"));

/// Links the binary target `program` as a static PIE. Does nothing if `RAVELIN_LINK_SHARED` is set,
/// in a cross build, or if the toolchain has no static glibc.
pub fn link_statically(program: &str) {
    println!("cargo::rerun-if-env-changed=RAVELIN_LINK_SHARED");
    let get_variable = |name| env::var(name).unwrap_or_default();
    let target = get_variable("TARGET");
    if !get_variable("RAVELIN_LINK_SHARED").is_empty()
        || target != get_variable("HOST")
        || !target.ends_with("-linux-gnu")
        || !["libc.a", "libm.a", "libgcc_eh.a", "rcrt1.o"].into_iter().all(is_installed)
    {
        return;
    }
    let output_directory = get_variable("OUT_DIR");
    for (file_name, contents) in LINKER_SCRIPTS.into_iter().chain([RESOLVER_SOURCE]) {
        fs::write(Path::new(&output_directory).join(file_name), contents)
            .expect("OUT_DIR is writable");
    }
    // The linker is the C compiler, so it compiles the source file. GNU ld then needs libc again.
    for argument in [
        &format!("-L{output_directory}"),
        "-static-pie",
        "-fPIE",
        "-Wl,--wrap=getaddrinfo",
        &format!("{output_directory}/{}", RESOLVER_SOURCE.0),
        "-lc",
    ] {
        println!("cargo::rustc-link-arg-bin={program}={argument}");
    }
}

/// The compiler prints `file_name` unchanged if it cannot find the file.
fn is_installed(file_name: &str) -> bool {
    let output = Command::new("cc").arg(format!("-print-file-name={file_name}")).output();
    output.is_ok_and(|output| output.stdout.starts_with(b"/"))
}
