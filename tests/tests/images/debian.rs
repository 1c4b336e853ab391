//! A real distribution: its tree, and its package manager.

use std::fs;

use ravelin_tests::http_server::HttpServer;
use ravelin_tests::images::get_image_fixtures;
use ravelin_tests::workspace::{Backend, Workspace, select_backends};

use crate::registry::Registry;
use crate::unpack::assert_tree_matches_umoci;
use crate::{CACHE, run_ravelin};

const INSTALL_AND_COMPILE: &str = r#"
    rm -f /etc/apt/sources.list.d/*
    echo "deb [trusted=yes] $MIRROR ./" >/etc/apt/sources.list
    apt-get update >&2
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends tcc libc6-dev >&2
    printf '#include <stdio.h>\nint main(void) { puts("compiled"); }' >hello.c
    tcc hello.c -o hello
    ./hello
    dpkg --audit
"#;

#[test]
fn pulled_debian_matches_umoci_and_installs_a_compiler_without_changing_the_host() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let mirror = HttpServer::start();
    for entry in fixtures.join("mirror").read_dir().unwrap().map(Result::unwrap) {
        let name = entry
            .file_name()
            .to_str()
            .unwrap()
            .replace('%', "%25")
            .replace('+', "%2b")
            .replace('~', "%7e");
        mirror.set_response(&format!("/./{name}"), "200 OK", &fs::read(entry.path()).unwrap());
    }
    let mut workspace = Workspace::new(Backend::Userns);
    let layout = fixtures.join("debian");
    let reference = Registry::start(fixtures, &workspace, &[]).pull_copy(&workspace, &layout);
    assert_tree_matches_umoci(fixtures, &workspace, &layout, "usr var");
    let describe_host =
        format!("find {CACHE}/layers /var/lib/dpkg/status -printf '%p %s %C@\\n' | md5sum");
    let host_before = workspace.run_unsandboxed(&describe_host).stdout;
    for backend in select_backends(&[Backend::Helper, Backend::Userns]) {
        workspace.backend = backend;
        // One backend also has a deny, under which the broker performs dpkg's calls.
        let deny = if backend == Backend::Helper { "--deny .env" } else { "" };
        let flags = format!(
            "--image {reference} --root {deny} --net 127.0.0.1:{} --env MIRROR={}",
            mirror.port,
            mirror.get_url("/")
        );
        workspace
            .run(&flags, INSTALL_AND_COMPILE)
            .assert_stdout_eq("compiled")
            .assert_output_lacks("W: Download");
        workspace
            .run(&flags, "test -x hello; rm hello hello.c; test ! -e /usr/bin/tcc")
            .assert_success();
    }
    assert_eq!(workspace.run_unsandboxed(&describe_host).stdout, host_before);
}

impl Registry<'_> {
    /// Pushes `layout`, pulls it into the cache of `workspace`, and returns its reference.
    fn pull_copy(&self, workspace: &Workspace, layout: &std::path::Path) -> String {
        let reference = self.push(layout, "debian", &[]);
        run_ravelin(workspace, &format!("image pull {reference}")).assert_success();
        reference
    }
}
