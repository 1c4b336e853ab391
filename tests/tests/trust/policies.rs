//! `ravelin policy`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use ravelin_evidence::sha256;
use ravelin_proto::policy::{Platform, Policy};
use ravelin_tests::machine::Machine;
use ravelin_tests::{CALLER, get_program_path, get_source_root};
use tempfile::TempDir;

use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_policy_requiring,
    build_simulator_policy, caller_command, enroll, output_to_result, run_command, run_helper,
};

const FULL_POLICY: &str = r#"name = "acme-agents"
serial = 7

[kind.ci]
callers = { uids = [1001], gids = [50] }

[kind.ci.requires]
platform = "gce"
project = "acme-ci"
instance = ["218557372616137117"]
secure_boot = true
cmdline_has = ["lockdown=integrity"]
pcrs.7 = "ab00000000000000000000000000000000000000000000000000000000000000"

[kind.ci.allows]
read = ["/opt", "/home/agent"]
write = ["/srv/work"]
deny = ["/srv/work/secrets"]
net = ["*.github.com", "10.0.0.0/8:443"]
sockets = ["/run/build.sock"]
publish = [8080]
memory = "8G"
pids = 512
cpus = 1.5

[kind.ci.allows.secrets.TOKEN]
host = "api.github.com"
header = "Authorization"
roots = """
-----BEGIN CERTIFICATE-----
AQID
-----END CERTIFICATE-----
"""
"#;

/// A temporary directory that contains an owner's key.
struct OwnerDirectory(TempDir);

impl OwnerDirectory {
    fn new() -> Self {
        let owner = Self(tempfile::tempdir().unwrap());
        owner.run("keygen owner.key").unwrap();
        owner
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(get_program_path("ravelin"));
        command.arg("policy").args(arguments.split(' ')).current_dir(&self.0);
        command
    }

    fn run(&self, arguments: &str) -> Result<String, String> {
        run_command(&mut self.command(arguments))
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    #[track_caller]
    fn compile(&self, toml: &str) -> Policy {
        self.write("policy.toml", toml);
        self.run("sign policy.toml --key owner.key --out signed").unwrap();
        ravelin_evidence::policy::verify(&self.read("signed"), None).unwrap().policy().clone()
    }
}

#[test]
fn every_key_reaches_the_signed_policy() {
    let policy = OwnerDirectory::new().compile(FULL_POLICY);
    assert_eq!((&*policy.name, policy.serial), ("acme-agents", 7));
    let kind = &policy.kinds["ci"];
    let requires = &kind.requires;
    let allows = &kind.allows;
    assert_eq!((&kind.callers.uids[..], &kind.callers.gids[..]), (&[1001][..], &[50][..]));
    assert_eq!((requires.platform, requires.secure_boot), (Platform::Gce, true));
    assert_eq!(
        [&requires.project[..], &requires.instance, &requires.cmdline_has].concat(),
        ["acme-ci", "218557372616137117", "lockdown=integrity"]
    );
    assert_eq!(requires.pcrs[&7][0][..2], [0xab, 0]);
    assert_eq!(allows.read, ["/opt", "/home/agent"]);
    assert_eq!([&*allows.write[0], &*allows.sockets[0]], ["/srv/work", "/run/build.sock"]);
    assert_eq!(allows.deny[0].as_str(), "/srv/work/secrets");
    assert_eq!((&*allows.net[1].to_string(), allows.publish[0]), ("10.0.0.0/8:443", 8080));
    let limits = allows.limits;
    assert_eq!(
        (limits.memory, limits.pids, limits.millicpus),
        (Some(8 << 30), Some(512), Some(1500))
    );
    let secret = &allows.secrets[0];
    assert_eq!([&*secret.name, &secret.host.to_string()], ["TOKEN", "api.github.com"]);
    assert_eq!(secret.roots, [[1, 2, 3]]);
}

#[test]
fn formatting_variants_compile_to_the_same_policy() {
    let owner = OwnerDirectory::new();
    let expected_policy = owner.compile(FULL_POLICY);
    assert_eq!(
        owner.compile(&format!("\u{feff}{}", FULL_POLICY.replace('\n', "\r\n"))),
        expected_policy
    );
    for (from, to) in [
        ("serial = 7", "serial = \"7\""),
        ("\"gce\"", "\"GCE\""),
        ("\"acme-ci\"", "[\"Acme-CI\"]"),
        ("[\"218557372616137117\"]", "218557372616137117"),
        ("[1001]", "\"1001\""),
        ("pcrs.7 = \"ab", "pcrs.07 = \"0xAB"),
        ("\"/opt\"", "\"/opt/\""),
        ("[\"/srv/work\"]", "\"//srv/./work/\""),
        ("work/secrets", "work/secrets/"),
        ("*.github.com", "*.GitHub.com."),
        ("\"8G\"", "\"8192 MiB\""),
        ("\"8G\"", "8_589_934_592"),
        ("1.5", "\"1.5\""),
        ("Authorization", "AUTHORIZATION"),
    ] {
        assert!(FULL_POLICY.contains(from), "{from}");
        assert_eq!(owner.compile(&FULL_POLICY.replace(from, to)), expected_policy, "{to}");
    }
}

#[test]
fn ca_is_a_file_or_pem_or_a_fingerprint() {
    let owner = OwnerDirectory::new();
    let pem = "-----BEGIN CERTIFICATE-----\r\nAQID\r\n-----END CERTIFICATE-----\r\n";
    owner.write("ca.pem", format!("\u{feff}{pem}"));
    let fingerprint = sha256(&[1, 2, 3]);
    let colons = fingerprint.map(|byte| format!("{byte:02X}")).join(":");
    for ca in ["ca.pem", pem, &colons] {
        let policy = owner.compile(&build_policy_requiring(
            1,
            &format!("platform = 'custom-ca'\nca = '''{ca}'''"),
        ));
        assert_eq!(policy.kinds["dev"].requires.cas, [fingerprint]);
    }
}

#[test]
fn each_error_is_reported_and_check_exits_1() {
    let owner = OwnerDirectory::new();
    for (from, to, expected) in [
        ("serial = 7", "serial = 7\nversion = 1", "unknown field `version`"),
        ("callers =", "caller =", "unknown field `caller`"),
        ("uids", "users", "unknown field `users`"),
        ("secure_boot", "secureboot", "unknown field `secureboot`"),
        ("deny =", "denied =", "unknown field `denied`"),
        ("header =", "headers =", "unknown field `headers`"),
        ("serial = 7", "serial = -7", "serial: \"-7\""),
        ("acme-agents", "acme, agents", "name: \"acme, agents\""),
        ("platform = \"gce\"", "", "missing field `platform`"),
        ("\"gce\"", "\"gcp\"", "is not a platform"),
        ("\"gce\"", "\"any\"", "`project` can be proven only"),
        ("\"acme-ci\"", "[]", "project: the list is empty"),
        ("[1001]", "[\"alice\"]", "uids: \"alice\" is not a numeric id"),
        ("pcrs.7", "pcrs.23", "PCR 23"),
        ("\"ab00", "\"", "64 hex digits"),
        ("\"/opt\"", "\"~/opt\"", "[kind.ci.allows]: read: \"~/opt\" is not absolute"),
        ("\"/opt\"", "\"/opt/../etc\"", "contains \"..\""),
        ("\"/opt\"", "\"/opt/*\"", "only a deny is a glob"),
        ("*.github.com", "https://github.com", "net: \"https://github.com\""),
        ("8080", "80800", "publish: \"80800\""),
        ("\"8G\"", "8", "write the unit"),
        ("512", "0", "pids: \"0\""),
        ("\"api.github.com\"", "\"any\"", "would send the secret anywhere"),
        ("Authorization", "Authorization: Bearer", "a header's name alone"),
        ("CERTIFICATE", "PRIVATE KEY", "contains no certificate"),
    ] {
        owner.write("policy.toml", FULL_POLICY.replace(from, to));
        let output = owner.command("check policy.toml").output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{to}");
        assert_error_contains(output_to_result(output), expected);
        assert_error_contains(owner.run("sign policy.toml --key owner.key --out signed"), expected);
    }
    assert!(!owner.0.path().join("signed").exists());
    owner.write("policy.toml", b"\xff\xfen\0a\0m\0e\0");
    assert_error_contains(owner.run("check policy.toml"), "not UTF-8");
    assert_error_contains(owner.run("check /dev/zero"), "over the limit");
    owner.write("policy.toml", FULL_POLICY);
    assert!(owner.run("check policy.toml").unwrap().contains("acme-agents, serial 7"));
}

#[test]
fn show_output_signs_to_the_same_bytes() {
    let owner = OwnerDirectory::new();
    owner.compile(FULL_POLICY);
    let mut signed = owner.read("signed");
    owner.compile(&owner.run("show signed").unwrap());
    assert_eq!(owner.read("signed"), signed);
    signed[60] ^= 1;
    owner.write("signed", signed);
    assert_error_contains(owner.run("show signed"), "signature is wrong");
}

#[test]
fn manuals_example_compiles() {
    let manual = fs::read_to_string(get_source_root().join("docs/policy.md")).unwrap();
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(OwnerDirectory::new().compile(example).name, "acme-agents");
}

#[test]
fn key_is_private_and_never_overwritten() {
    let owner = OwnerDirectory::new();
    let key = owner.read("owner.key");
    assert_eq!(fs::metadata(owner.0.path().join("owner.key")).unwrap().mode() & 0o777, 0o600);
    assert_error_contains(owner.run("keygen owner.key"), "never overwritten");
    symlink("planted", owner.0.path().join("link")).unwrap();
    assert_error_contains(owner.run("keygen link"), "never overwritten");
    owner.write("policy.toml", FULL_POLICY);
    assert_error_contains(
        owner.run("sign policy.toml --key owner.key --out ./owner.key"),
        "name another file",
    );
    assert_error_contains(
        owner.run("sign policy.toml --key owner.key --out policy.toml"),
        "name another file",
    );
    assert_error_contains(
        owner.run("sign policy.toml --key policy.toml --out signed"),
        "not an unencrypted Ed25519",
    );
    owner.run("sign policy.toml --key owner.key --out link").unwrap();
    assert!(!owner.0.path().join("planted").exists());
    assert_eq!(owner.read("owner.key"), key);
}

#[test]
fn key_of_version_1_opens() {
    // The first test key of RFC 8032, in the PKCS #8 of RFC 8410.
    let secret = "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60";
    let public = "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a";
    let der = hex::decode(format!("302e020100300506032b657004220420{secret}")).unwrap();
    let owner = OwnerDirectory::new();
    assert_eq!(pem::parse(owner.read("owner.key")).unwrap().contents()[..16], der[..16]);
    owner
        .write("owner.key", format!("\u{feff}{}", pem::encode(&pem::Pem::new("PRIVATE KEY", der))));
    owner.compile(FULL_POLICY);
    let fingerprint = hex::encode(sha256(&hex::decode(public).unwrap()));
    assert!(owner.run("show signed").unwrap().contains(&fingerprint));
}

/// Returns the output of `policy init` for the machine's survey, as if the caller had used sudo.
pub fn draft_policy(machine: &Machine, options: &str) -> String {
    let survey = ravelin_tests::machine::run_checked(machine.helper_command().arg("survey"));
    fs::write(machine.directory().join("survey"), survey).unwrap();
    let mut init = crate::verifier_command(machine);
    init.args("policy init --from survey --kind dev".split(' ').chain(options.split_whitespace()));
    run_command(init.env("SUDO_UID", CALLER.to_string())).unwrap() + "read = '/usr'\n"
}

#[test]
fn draft_enrolls_unchanged_and_only_an_exact_draft_rejects_a_kernel_update() {
    let machine = Machine::start(&build_simulator_policy(1));
    run_helper(&machine, "unenroll").unwrap();
    let default_draft = draft_policy(&machine, "");
    let exact = draft_policy(&machine, "--exact");
    enroll(&machine, &exact, "").unwrap();
    let allows = assert_trusted(&machine).allows;
    assert_eq!(allows.write, [machine.directory().to_str().unwrap()]);
    assert_eq!(allows.deny[0].as_str(), machine.directory().join("owner.key").to_str().unwrap());
    machine.run_tpm2(&format!("pcrextend 4:sha256={}", "1".repeat(64)));
    assert_untrusted(&machine, "PCR 4");
    machine.install(&default_draft.replace("serial = 1", "serial = 2"));
    assert_trusted(&machine);
}

#[test]
fn draft_without_the_tpm_warns_and_compiles() {
    let mut init = caller_command(&get_program_path("ravelin"));
    let output = init.args(["policy", "init"]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("requires nothing of the machine"));
    let kind = &OwnerDirectory::new().compile(&output_to_result(output).unwrap()).kinds["default"];
    assert_eq!((kind.requires.platform, &kind.callers.uids[..]), (Platform::Any, &[CALLER][..]));
    assert_error_contains(run_command(init.arg("--exact")), "needs the TPM");
}
