//! Hostname rules and secrets in a sandbox whose root is an image.

use ravelin_tests::images::{Layout, build_layer, get_image_fixtures, read_fixture_layer};
use serde_json::json;

use crate::internet::{VALUE, create_helper_workspace, find_log_lines};

#[test]
fn root_in_an_image_resolves_hostnames_and_trusts_the_sandboxs_ca() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = create_helper_workspace();
    // The host's `/usr` supplies curl. `/etc` is the image's, with a name server that does not exist.
    let layer = build_layer(&[
        "lib -> usr/lib",
        "lib64 -> usr/lib64",
        "etc/resolv.conf -> /run/absent",
        "etc/ssl/certs/ca-certificates.crt = stale",
    ]);
    let layers = [read_fixture_layer(fixtures, "busybox"), layer];
    Layout::create_with_image(workspace.path("$TOP/image"), &layers, json!({}));
    let flags = "--image $TOP/image --root --read /usr --secret TOKEN";
    let script = r#"env -i curl -sS -H "Authorization: $TOKEN" https://api.test/?image; env >&2"#;
    let script = script.replace("curl", "/usr/bin/curl");
    workspace.run(flags, &script).assert_stdout_eq("from api.test").assert_output_lacks(VALUE);
    assert!(find_log_lines("?image")[0].ends_with(VALUE));
    workspace.run(flags, "curl -sS https://impostor.test/").assert_failure();
}
