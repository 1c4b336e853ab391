//! Sandboxes whose root is a cached image, against container runtimes.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use ravelin_tests::images::{Layout, build_layer, get_image_fixtures, read_fixture_layer};
use ravelin_tests::machine::run_checked;
use ravelin_tests::process::RunningCommand;
use ravelin_tests::{CALLER, get_source_root};
use serde_json::{Value, json};

use crate::fixture::{CommandLine, Fixture, TRUE, parse_proc_size, run_as_caller};
use crate::measure::{measure_medians, wait_until_idle};
use crate::table::{Figure, Goal, Table};

const EXTRA_FILE_COUNT: usize = 50_000;
/// How long each container runtime is measured.
const PEER_DURATION: Duration = Duration::from_secs(5);
const SANDBOX_COUNT: usize = 200;

/// Creates a layout of Debian with [`EXTRA_FILE_COUNT`] more files, in the same single layer.
fn create_large_image(fixture: &Fixture, fixtures: &Path) -> PathBuf {
    let entries = Vec::from_iter(
        (0..EXTRA_FILE_COUNT).map(|index| format!("opt/{}/{index} = data", index / 100)),
    );
    let mut layer = build_layer(&Vec::from_iter(entries.iter().map(String::as_str)));
    // The two empty blocks that end an archive.
    layer.truncate(layer.len() - 1024);
    layer.extend(read_fixture_layer(fixtures, "debian"));
    Layout::create_with_image(fixture.workspace.path("$TOP/large"), &[layer], json!({})).path
}

/// Returns a rootless command line that runs `/bin/true` in Debian, for each container runtime. They
/// keep their state in the workspace, and are given no cgroup.
fn build_peers(fixture: &Fixture, fixtures: &Path) -> Vec<(&'static str, CommandLine)> {
    let Ok(output) = Command::new(get_source_root().join("tests/images/unpack-peers")).output()
    else {
        return Vec::new();
    };
    let peers = String::from_utf8_lossy(output.stdout.trim_ascii()).into_owned();
    let unpack = format!(
        "{0}/bin/umoci unpack --rootless --image {0}/debian:latest $TOP/bundle; mkdir $TOP/run",
        fixtures.display()
    );
    fixture.workspace.run_unsandboxed(&unpack).assert_success();
    let config_path = fixture.workspace.path("$TOP/bundle/config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&config_path).unwrap()).unwrap();
    config["process"]["args"] = json!([TRUE]);
    config["process"]["terminal"] = json!(false);
    config["linux"]["namespaces"].as_array_mut().unwrap().push(json!({ "type": "network" }));
    fs::write(&config_path, config.to_string()).unwrap();
    // Without these variables Podman's clean-up cannot start, and each run waits 20 s for it.
    let variables = format!(
        "'LD_LIBRARY_PATH={peers}/lib', 'PATH={peers}/bin:/usr/bin', 'CONTAINERS_CONF=$TOP/containers.conf'"
    );
    let settings = format!("[engine]\nlock_type = 'file'\nconmon_env_vars = [{variables}]\n");
    fixture.workspace.write("$TOP/containers.conf", &settings);
    let environment = format!(
        "/usr/bin/env LD_LIBRARY_PATH={peers}/lib PATH={peers}/bin:/usr/bin XDG_RUNTIME_DIR=$TOP/run \
         CONTAINERS_CONF=$TOP/containers.conf"
    );
    [
        ("crun", "crun --root $TOP/run/crun --cgroup-manager disabled run --bundle $TOP/bundle bench".into()),
        ("runc", "runc --root $TOP/run/runc --rootless true run --bundle $TOP/bundle bench".into()),
        (
            "Podman",
            format!(
                "podman --root $TOP/podman --runroot $TOP/run/podman --tmpdir $TOP/run/tmp --storage-driver vfs \
                 --events-backend none --cgroup-manager cgroupfs --runtime {peers}/bin/runc --conmon {peers}/bin/conmon \
                 run --rm --network none --log-driver none --rootfs $TOP/bundle/rootfs {TRUE}"
            ),
        ),
    ]
    .map(|(name, arguments): (_, String)| (name, fixture.unsandboxed(&format!("{environment} {arguments}"))))
    .into()
}

/// Podman leaves a process that keeps its user namespace, and records its id.
fn stop_podman_pause_process(fixture: &Fixture) {
    let stop = "for file in $(find $TOP/run -name pause.pid); do kill $(cat $file); done";
    fixture.workspace.run_unsandboxed(stop);
}

fn compare_with_peers(
    table: &mut Table,
    fixture: &Fixture,
    fixtures: &Path,
    ravelin: &CommandLine,
) {
    for (name, peer) in build_peers(fixture, fixtures) {
        let start_time = Instant::now();
        let output = peer.command().uid(CALLER).gid(CALLER).output().unwrap();
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            table.note(format!(
                "{name} does not start on this machine: `{}`",
                message.lines().last().unwrap_or_default()
            ));
            continue;
        }
        let round_count =
            (PEER_DURATION.div_duration_f64(start_time.elapsed()) as usize).clamp(1, 100);
        let [own, other] =
            run_as_caller(|| measure_medians(round_count, [&|| ravelin.run(), &|| peer.run()]));
        table.compare(
            "`--image --root`, through the helper",
            own,
            (name, other),
            Goal::Faster(3.0),
        );
    }
    stop_podman_pause_process(fixture);
}

/// Returns the machine's memory for each idle sandbox with `flags`, including its `ravelin` process.
/// Also returns those sandboxes.
fn measure_memory(fixture: &Fixture, flags: &str) -> (Figure, Vec<RunningCommand>) {
    let read_available = || {
        wait_until_idle();
        parse_proc_size(&fs::read_to_string("/proc/meminfo").unwrap(), "MemAvailable:")
    };
    let before = read_available();
    let line = fixture.ravelin(&format!("run {flags} -- sh -c")).args(["echo started; read -r _"]);
    let start_sandbox = |_| {
        let mut running = RunningCommand::start(line.command().uid(CALLER).gid(CALLER));
        running.expect_line("started");
        running
    };
    let sandboxes = Vec::from_iter((0..SANDBOX_COUNT).map(start_sandbox));
    (Figure::bytes((before - read_available()) / SANDBOX_COUNT as f64), sandboxes)
}

pub fn measure_images(table: &mut Table) {
    let Some(fixtures) = get_image_fixtures() else {
        return table.note("The test images could not be built.");
    };
    let fixture = Fixture::new();
    let [debian, large] =
        [fixtures.join("debian"), create_large_image(&fixture, fixtures)].map(|path| {
            let import = fixture.ravelin("image import").args([&path]);
            run_checked(import.command().uid(CALLER).gid(CALLER));
            format!("--image {}", path.display())
        });
    for backend in ["helper", "userns"] {
        let flags =
            [String::new(), debian.clone(), format!("{debian} --root"), format!("{large} --root")];
        let [plain, image, root, large] =
            flags.map(|flags| fixture.spawn(&format!("--via {backend} {flags}")).into_workload());
        let [plain, image, root, large] =
            run_as_caller(|| measure_medians(200, [&plain, &image, &root, &large]));
        table.compare(
            format!("`--via {backend} --image`"),
            image,
            ("no image", plain),
            Goal::AtMost(2.0),
        );
        table.compare("The same, with `--root`", root, ("no image", plain), Goal::AtMost(2.0));
        table.compare(
            "The same, with 50,000 more files",
            large,
            ("Debian", root),
            Goal::AtMost(1.1),
        );
    }
    let flags = format!("{debian} --root");
    compare_with_peers(table, &fixture, fixtures, &fixture.spawn(&flags));
    // The first set stays alive, because its teardown would free memory during the second measurement.
    let [plain, image] = ["", &flags].map(|flags| measure_memory(&fixture, flags));
    table.compare(
        "The machine's memory for each live sandbox, with its `ravelin run`",
        image.0,
        ("no image", plain.0),
        Goal::Under(2e6),
    );
}
