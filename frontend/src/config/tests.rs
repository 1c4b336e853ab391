use std::time::Duration;

use ravelin_proto::request::{Access, FilesystemMode, Limits};

use super::*;
use crate::{Ulimit, Via};

const MOLTIS: &str = "[tools.exec.sandbox]\nbackend = \"restricted-host\"\n";

fn list_paths(sandbox: &Sandbox) -> Vec<(&str, Access)> {
    sandbox.paths.iter().map(|rule| (rule.path.to_str().unwrap(), rule.access)).collect()
}

#[track_caller]
fn assert_rejected(text: &str, expected: &str) {
    let error = parse(text).unwrap_err().to_string();
    assert!(error.contains(expected), "{text:?} gave {error:?}");
}

#[test]
fn native_keys_match_the_flags() {
    let sandbox = parse(
        r#"read = ["/opt"]
        write = "/srv"
        socket = ["/run/db"]
        deny = [".env"]
        net = ["Example.com:443"]
        publish = [8080, "8081"]
        secret = "github"
        env = ["A=b=c"]
        cwd = "/srv"
        timeout = 30
        idle = "5m"
        memory = "512 MiB"
        tmp-size = "64M"
        pids = "64"
        cpus = 1.5
        via = "Helper"
        require-kind = "ci"
        best_effort = true"#,
    )
    .unwrap();
    let granted = [("/opt", Access::Read), ("/run/db", Access::Socket), ("/srv", Access::Write)];
    assert_eq!(list_paths(&sandbox), granted);
    assert_eq!(
        [sandbox.deny, sandbox.net, sandbox.secrets],
        [[".env"], ["example.com:443"], ["github"]]
    );
    assert_eq!(
        (Vec::from_iter(sandbox.publish.iter().map(|rule| rule.port)), sandbox.env.0),
        (vec![8080, 8081], vec![("A".into(), "b=c".into())])
    );
    assert_eq!([sandbox.timeout, sandbox.idle], [30, 300].map(Duration::from_secs).map(Some));
    let limits = Limits { memory: Some(512 << 20), pids: Some(64), millicpus: Some(1500) };
    assert_eq!((sandbox.limits, sandbox.via, sandbox.best_effort), (limits, Via::Helper, true));
    assert_eq!(sandbox.tmp_size, Some(64 << 20));
    assert_eq!((sandbox.cwd, sandbox.require_kind), (Some("/srv".into()), Some("ci".into())));
}

#[test]
fn file_saved_on_windows_reads_the_same() {
    let sandbox = parse("\u{feff}read = [\r\n  \"/opt\",\r\n]\r\n").unwrap();
    assert_eq!(list_paths(&sandbox), [("/opt", Access::Read)]);
}

#[test]
fn errors_name_their_key() {
    assert_rejected("denny = [\".env\"]", "\"denny\": there is no such key. Is \"deny\" meant?");
    assert_rejected("memory = 512", "\"memory\": \"512\" is under 1 MiB");
    assert_rejected("net = true", "\"net\": a string or a list");
    assert_rejected("publish = 70000", "too large");
    assert_rejected("[env]\nA = 1\ndeny = \".env\"", "\"deny\" is inside this table");
    assert_rejected("best-effort = true\nbest_effort = false", "one key");
    assert_rejected("read = [", "line 1");
    assert_rejected("[env]\nrequire-kind = 'ci'", "\"require-kind\" is inside this table");
    assert_rejected("colour = 1", "The keys are read, write, ");
    assert_rejected(
        "[sandbox]\nno_network = 'yes'",
        "[sandbox] \"no_network\": \"yes\" is not true",
    );
    assert_rejected("[sandbox]\nresource_limits = 1", "\"resource_limits\"");
}

#[test]
fn moltis_with_no_path_keys_is_restricted_host() {
    for text in [MOLTIS, "[sandbox]\nbackend = 'restricted-host'"] {
        let sandbox = parse(text).unwrap();
        assert_eq!(sandbox.config.host_paths.writable, [Path::new("/")]);
        assert_eq!(sandbox.filesystem_mode, FilesystemMode::Host);
        use Ulimit::*;
        assert_eq!(
            sandbox.ulimits,
            [Processes(256), Files(1024), CpuSeconds(300), AddressSpace(512 << 20)]
        );
    }
}

#[test]
fn moltis_limits_become_its_ulimits() {
    let limits = "resource_limits = { memory_limit = '2G', cpu_quota = 1.2, pids_max = 99 }";
    let sandbox = parse(&format!("{MOLTIS}{limits}")).unwrap();
    use Ulimit::*;
    assert_eq!(
        sandbox.ulimits,
        [Processes(99), Files(1024), CpuSeconds(120), AddressSpace(2 << 30)]
    );
    assert_eq!(sandbox.limits, Limits::default());
}

#[test]
fn star_in_a_moltis_glob_also_matches_slashes() {
    for (glob, expected) in [
        ("/data/secrets/**", &["/data/secrets/**"][..]),
        ("**/.env*", &["**/.env*"]),
        ("/data/*.key", &["/data/**/*.key"]),
        ("/home/*/.ssh", &["/home/*/**/.ssh"]),
        ("/data/a*b", &["/data/a*b", "/data/a*/**/*b"]),
        ("/data/{*.pem,*.key}", &["/data/**/{*.pem,*.key}"]),
        ("/data/a*[0-9]", &["/data/a*[0-9]", "/data/a*/**/*[0-9]"]),
        ("/data/a\\*b", &["/data/a\\*b"]),
        ("/data/*.{pem,key}", &["/data/**/*.{pem,key}"]),
    ] {
        let sandbox = parse(&format!("[tools.exec]\nfs_deny_paths = ['{glob}']")).unwrap();
        assert_eq!(sandbox.deny, expected);
    }
}

#[test]
fn moltis_variables_come_from_the_environment_before_the_file() {
    let text = "count = ${N}\npaths = '${A} ${B} ${UNSET} ${'\n[env]\nA = 'file'\nB = 'file'";
    let get_variable = |name: &str| ["A", "N"].contains(&name).then(|| "7".to_owned());
    let file = moltis::parse_with_variables(text, get_variable).unwrap();
    assert_eq!(file["count"].as_integer(), Some(7));
    assert_eq!(file["paths"].as_str(), Some("7 file ${UNSET} ${"));

    let references = "${RAVELIN_TEST_LONG}".repeat(5000);
    let value = "a".repeat(1000);
    let text = format!("{MOLTIS}image = '{references}'\n[env]\nRAVELIN_TEST_LONG = '{value}'");
    assert!(matches!(parse(&text), Err(ConfigError::ExpansionTooLarge)));
}

#[test]
fn rest_of_a_moltis_file_is_ignored() {
    let sandbox_keys = "mode = 'all'\nscope = 'session'\nworkspace_mount = 'rw'\nno_network = false\n\
        tools_policy.allow = ['exec']\npackages = ['git']\nhost_data_dir = '/d'\nwasm_memory_limit = 1\n\
        firecracker_kernel_path = '/k'\nfirecracker_rootfs_path = '/r'\nshared_home_dir = '/h'\n";
    let other_tables = "[env]\nAPI_KEY = 'dummy'\n[memory]\nbackend = 'builtin'\n\
        [tools.fs]\ndeny_paths = ['/a']\nallow_paths = ['/b']\n[[hooks.hooks]]\ntimeout = 5\n";
    let sandbox = parse(&format!("title = 'x'\n{MOLTIS}{sandbox_keys}{other_tables}")).unwrap();
    assert_eq!(format!("{sandbox:?}"), format!("{:?}", parse(MOLTIS).unwrap()));
}

#[test]
fn misspelt_or_misplaced_rule_is_an_error() {
    for key in [
        "fs_deny_path",
        "fs_denny_paths",
        "fs-deny-paths",
        "FS_ALLOW_PATHS",
        "fs_alow_paths",
        "fsDenyPaths",
        "deny_paths",
        "denied_paths",
        "fs_allowed_paths",
        "fs_deny",
        "fs_read_paths",
        "deny",
        "sf_deny_pats",
    ] {
        assert_rejected(&format!("{MOLTIS}{key} = ['/a']"), "the keys for paths are");
        assert_rejected(&format!("{MOLTIS}{key} = '/a'"), key);
    }
    for table in ["tools.exec.sandbox.resource_limits", "tools", "server"] {
        assert_rejected(&format!("{MOLTIS}[{table}]\nfs_deny_paths = ['/a']"), "would be ignored");
    }
    assert_rejected(&format!("{MOLTIS}resource_limits.pid_max = 9"), "the keys for limits are");
    assert_rejected(&format!("{MOLTIS}memory_limit = '1G'"), "the keys for limits are");
    assert_rejected(&format!("{MOLTIS}no-network = true"), "the keys for isolation are");
    assert_rejected("[tools.exec]\nfs_allow_paths = ['/a']", "the keys for paths are");
    assert_rejected("[tools.exec.sandbx]\nno_network = true", "would be ignored");
    assert_rejected(&format!("denny = '.env'\n{MOLTIS}"), "Is \"deny\" meant?");
}

#[test]
fn container_backends_are_rejected() {
    assert_rejected("[sandbox]\nbackend = 'docker'", "\"docker\"");
    assert_rejected(&format!("{MOLTIS}[sandbox]"), "keep one");
}
