//! Pulls from Debian's docker-registry, to which skopeo pushes.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use ravelin_tests::http_server::HttpServer;
use ravelin_tests::images::{Layout, build_layer, get_architecture, get_image_fixtures};
use ravelin_tests::machine::run_checked;
use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::wait_until;
use ravelin_tests::workspace::{Backend, Workspace};
use serde_json::json;

use crate::{count_layers, create_busybox_image, list_images, run_ravelin};

/// `agent:dummy-password`, in base64.
const ENCODED_CREDENTIALS: &str = "YWdlbnQ6ZHVtbXktcGFzc3dvcmQ=";
const HTPASSWD: &str = "agent:$2y$04$abcdefghijklmnopqrstuuO8vrMX5UCeOtULTSyYLg9ZZ23ypbNmq";

pub struct Registry<'a> {
    fixtures: &'a Path,
    pub address: String,
    _server: RunningCommand,
}

/// An address of its own keeps other tests from taking a port before the registry does.
fn generate_loopback_address() -> String {
    format!("127.19.{}.{}", fastrand::u8(..), fastrand::u8(1..255))
}

impl<'a> Registry<'a> {
    /// Starts a registry that stores its files in `$TOP/registry`. `settings` are variables that
    /// configure it.
    pub fn start(fixtures: &'a Path, workspace: &Workspace, settings: &[(&str, &str)]) -> Self {
        Self::start_at(fixtures, workspace, generate_loopback_address(), settings)
    }

    /// Like [`Self::start`], with the self-signed certificate `$TOP/certificate.pem`.
    fn start_with_tls(
        fixtures: &'a Path,
        workspace: &Workspace,
        settings: &[(&str, &str)],
    ) -> Self {
        let host = generate_loopback_address();
        let identity = rcgen::generate_simple_self_signed([host.clone()]).unwrap();
        workspace.write("$TOP/certificate.pem", &identity.cert.pem());
        workspace.write("$TOP/key.pem", &identity.signing_key.serialize_pem());
        let tls = [
            ("REGISTRY_HTTP_TLS_CERTIFICATE", "$TOP/certificate.pem"),
            ("REGISTRY_HTTP_TLS_KEY", "$TOP/key.pem"),
        ];
        Self::start_at(fixtures, workspace, host, &[settings, &tls].concat())
    }

    fn start_at(
        fixtures: &'a Path,
        workspace: &Workspace,
        host: String,
        settings: &[(&str, &str)],
    ) -> Self {
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string();
        let storage = "storage: {filesystem: {rootdirectory: $TOP/registry}}";
        workspace.write("$TOP/registry.yml", &format!("version: 0.1\nlog: {{level: error, accesslog: {{disabled: true}}}}\n{storage}\nhttp: {{addr: '{address}'}}\n"));
        let mut command = workspace.command(fixtures.join("bin/docker-registry"));
        command.arg("serve").arg(workspace.path("$TOP/registry.yml"));
        let server = RunningCommand::start(
            command.envs(settings.iter().map(|(name, value)| (name, workspace.expand(value)))),
        );
        wait_until("the registry listens", || TcpStream::connect(&address).is_ok());
        Self { fixtures, address, _server: server }
    }

    /// Pushes the tag `latest` of `layout` as `name`, with skopeo's `flags`. Returns its reference.
    pub fn push(&self, layout: &Path, name: &str, flags: &[&str]) -> String {
        let reference = format!("{}/{name}", self.address);
        let mut skopeo = Command::new(self.fixtures.join("bin/skopeo"));
        skopeo
            .env_clear()
            .args(["--insecure-policy", "copy", "--dest-tls-verify=false"])
            .args(flags);
        run_checked(
            skopeo
                .arg(format!("oci:{}:latest", layout.display()))
                .arg(format!("docker://{reference}")),
        );
        reference
    }
}

#[test]
fn image_is_pulled_on_first_use_in_each_format_and_then_needs_no_registry() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    let registry = Registry::start(fixtures, &workspace, &[]);
    let formats: [(&str, &[&str]); 3] =
        [("oci", &[]), ("docker", &["--format=v2s2"]), ("zstd", &["--dest-compress-format=zstd"])];
    let references = formats.map(|(name, flags)| {
        let layout = create_busybox_image(
            fixtures,
            &workspace,
            name,
            &[&["a"], &[&format!("marker = {name}")]],
            json!({}),
        );
        let reference = registry.push(&layout.path, &format!("team/{name}:1"), flags);
        let output = workspace.run(&format!("--image {reference}"), "cat /marker");
        output.assert_stdout_eq(name).assert_stderr_contains("layer 3 of 3");
        output.assert_that(
            output.stderr.contains("layer 1") == (name == "oci"),
            "a shared layer to be pulled once",
        );
        reference
    });
    workspace
        .run_unsandboxed(
            "find $TOP/registry -name data | xargs -n1 od -An -tx1 -N4 | grep -q '28 b5 2f fd'",
        )
        .assert_success();
    run_ravelin(&workspace, &format!("image pull {}/absent", registry.address))
        .assert_rejected("status 404");
    drop(registry);
    workspace.run(&format!("--image {}", references[0]), "cat /marker").assert_stdout_eq("oci");
    run_ravelin(&workspace, &format!("image pull {}", references[0]))
        .assert_rejected("cannot connect");
    assert_eq!((list_images(&workspace).len(), count_layers(&workspace)), (3, 5));
}

#[test]
fn platform_is_selected_from_an_index_and_a_digest_pins_it() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    let registry = Registry::start(fixtures, &workspace, &[]);
    let layout = Layout::create(workspace.path("$TOP/image"));
    let add_image = |architecture: &str| {
        layout.add_image(
            &[build_layer(&[architecture])],
            json!({ "User": architecture }),
            architecture,
        )
    };
    let push_index = |architectures: &[&str]| {
        let index = json!({ "schemaVersion": 2, "manifests": Vec::from_iter(architectures.iter().copied().map(add_image)) });
        layout.set_tags(&[(
            "latest",
            layout.add_blob("index.v1+json", index.to_string().as_bytes()),
        )]);
        let digest_path = workspace.expand("$TOP/digest");
        (
            registry.push(&layout.path, "multi", &["--all", "--digestfile", &digest_path]),
            workspace.read(&digest_path),
        )
    };
    let (reference, digest) = push_index(&["s390x", get_architecture(), "riscv64"]);
    run_ravelin(&workspace, &format!("image pull {reference}"))
        .assert_stdout_eq(&format!("{reference}:latest"));
    push_index(&["s390x"]);
    run_ravelin(&workspace, &format!("image pull {reference}"))
        .assert_rejected(r#"only for ["linux/s390x"]"#);
    run_ravelin(&workspace, &format!("image pull {reference}@{digest}")).assert_success();
    assert_eq!(
        Vec::from_iter(list_images(&workspace).iter().map(|image| image["user"].clone())),
        [get_architecture(); 2]
    );

    let hash = digest.trim_start_matches("sha256:");
    let path = workspace
        .path(&format!("$TOP/registry/docker/registry/v2/blobs/sha256/{}/{hash}/data", &hash[..2]));
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("riscv64", "riscv32")).unwrap();
    run_ravelin(&workspace, &format!("image pull {reference}@{digest}"))
        .assert_rejected(&format!("{digest} was expected"));
}

#[test]
fn private_registry_needs_a_trusted_certificate_and_dockers_credentials() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    let layout = Layout::create_with_image(
        workspace.path("$TOP/image"),
        &[build_layer(&["file"])],
        json!({}),
    );
    Registry::start(fixtures, &workspace, &[]).push(&layout.path, "private", &[]);
    workspace.write("$TOP/htpasswd", HTPASSWD);
    let settings = [
        ("REGISTRY_AUTH_HTPASSWD_REALM", "test"),
        ("REGISTRY_AUTH_HTPASSWD_PATH", "$TOP/htpasswd"),
    ];
    let registry = Registry::start_with_tls(fixtures, &workspace, &settings);
    let pull = |config: serde_json::Value| {
        workspace.write("$TOP/home/.docker/config.json", &format!("\u{feff}{config}"));
        let mut command =
            workspace.ravelin_command(&format!("image pull {}/private", registry.address));
        command.env("SSL_CERT_FILE", workspace.path("$TOP/certificate.pem"));
        CommandOutput::capture(command.env("PATH", workspace.expand("$TOP/bin:/usr/bin:/bin")))
    };
    run_ravelin(&workspace, &format!("image pull {}/private", registry.address))
        .assert_rejected("certificate");
    pull(json!({ "auths": { "127.0.0.1:1": { "auth": ENCODED_CREDENTIALS } } }))
        .assert_rejected("docker login");
    pull(json!({ "auths": { &registry.address: { "username": "agent", "password": "wrong" } } }))
        .assert_rejected("docker login");
    pull(json!({ "auths": { format!("https://{}/v1/", registry.address): { "auth": ENCODED_CREDENTIALS } } })).assert_success();
    let response = json!({ "Username": "agent", "Secret": "dummy-password" });
    workspace.write(
        "$TOP/helper",
        &format!("#!/bin/sh\ntest \"$1 $(cat)\" = 'get {}' && echo '{response}'", registry.address),
    );
    workspace.install(workspace.path("$TOP/helper"), "$TOP/bin/docker-credential-test");
    pull(json!({ "credsStore": "absent", "credHelpers": { &registry.address: "test" } }))
        .assert_success();
    pull(json!({ "credsStore": "absent" })).assert_rejected("docker-credential-absent");
}

#[test]
fn bearer_token_is_requested_from_the_realm_that_the_registry_names() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    let layout = Layout::create_with_image(
        workspace.path("$TOP/image"),
        &[build_layer(&["file"])],
        json!({}),
    );
    Registry::start(fixtures, &workspace, &[]).push(&layout.path, "public", &[]);
    let token_service = HttpServer::start();
    // This authenticator of the registry sends a bearer challenge, and accepts any token.
    let realm = token_service.get_url("/token");
    let registry = Registry::start(
        fixtures,
        &workspace,
        &[("REGISTRY_AUTH_SILLY_REALM", &realm), ("REGISTRY_AUTH_SILLY_SERVICE", "test")],
    );
    let pull = || run_ravelin(&workspace, &format!("image pull {}/public", registry.address));
    pull().assert_rejected("status 404");
    token_service.set_response(
        "/token?scope=repository%3Apublic%3Apull&service=test",
        "200 OK",
        br#"{"token":"dummy"}"#,
    );
    pull().assert_success();
    assert_eq!(token_service.get_request_count(), 2);
}
