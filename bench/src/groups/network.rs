//! Egress's speed, its cost for each connection and at start-up, and its memory.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::{env, fs, thread};

use ravelin_tests::machine::run_checked;
use ravelin_tests::namespaces;
use ravelin_tests::process::Process;
use rcgen::{CertifiedKey, KeyPair};
use rustls::crypto::ring;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::client::{self, write_text};
use crate::fixture::{CommandLine, Fixture, build_policy, parse_proc_size, run_as_caller};
use crate::measure::{Times, measure_medians, run_interleaved};
use crate::table::{Figure, Goal, Table};

const NET: &str = "--net bench.test --net localhost";
const GIGABYTE: u64 = 1_000_000_000;
const TLS_BYTES: u64 = 300_000_000;

/// Moves this thread to a new network namespace, and starts the servers and a machine in it.
fn create_network_fixture() -> Fixture {
    namespaces::unshare_system_directories();
    namespaces::unshare_network();
    fs::write("/etc/hosts", "127.0.0.1 localhost bench.test\n").unwrap();
    let identity = rcgen::generate_simple_self_signed(["bench.test".into()]).unwrap();
    let root = identity.cert.pem();
    let [baseline, tls] = [7000, 443].map(|port| TcpListener::bind(("127.0.0.1", port)).unwrap());
    thread::spawn(move || client::serve(&baseline).unwrap());
    thread::spawn(move || serve_tls(&tls, &identity).unwrap());

    let fixture = Fixture::with_policy(&build_policy(
        1,
        &format!(
            "net = ['bench.test', 'localhost']\n\
             secrets.TOKEN = {{ host = 'bench.test', header = 'Authorization', roots = '''{root}''' }}"
        ),
    ));
    assert!(
        fixture.machine.add_secret("TOKEN", b"dummy-0123456789abcdefghijklmnop").status.success()
    );
    fixture.workspace.write("root.pem", &root);
    fs::copy(env::current_exe().unwrap(), fixture.workspace.path("client")).unwrap();
    fixture
}

/// Returns the median times that the client prints for `job`: unsandboxed, then on each backend.
fn measure_client(fixture: &Fixture, rounds: usize, job: &str) -> [Figure; 3] {
    let arguments = format!("$TOP/work/client --client {job}");
    let run = |via: &str| fixture.ravelin(&format!("run --via {via} {NET} -- {arguments}"));
    let lines = [fixture.unsandboxed(&arguments), run("helper"), run("userns")];
    let seconds = |line: &CommandLine| String::from_utf8(run_checked(&mut line.command())).unwrap();
    run_as_caller(|| {
        run_interleaved(rounds, |index| seconds(&lines[index]).trim().parse().unwrap())
    })
    .map(|samples| Times::from_iter(samples).median())
}

pub fn measure_transfers(table: &mut Table) {
    let fixture = &create_network_fixture();
    let egress = Process(fixture.machine.pid("egress"));
    let peak = || Figure::bytes(parse_proc_size(&egress.read("status"), "VmHWM:"));
    measure_client(fixture, 3, "download bench.test:7000 10000000");
    let after_small = peak();
    for direction in ["download", "upload"] {
        let times = measure_client(fixture, 3, &format!("{direction} bench.test:7000 {GIGABYTE}"));
        let [unsandboxed, helper, userns] = times.map(|time| time.speed_of(GIGABYTE));
        let goal = Goal::Reaches(f64::min(500e6, unsandboxed.value / 2.0));
        table.compare(format!("A 1 GB {direction}"), helper, ("direct", unsandboxed), goal);
        table.compare("The same, `--via userns`", userns, ("direct", unsandboxed), goal);
    }
    let name = "Egress's peak memory after 1 GB";
    table.compare(name, peak(), ("after 10 MB", after_small), Goal::Adds(1e6));

    let curl = "/usr/bin/curl -sSf -o /dev/null https://bench.test/";
    let direct = fixture.unsandboxed(curl).append("--cacert root.pem").into_workload();
    let masked = fixture.ravelin(&format!("run {NET} --secret TOKEN -- {curl}")).into_workload();
    let [direct, masked] = run_as_caller(|| measure_medians(3, [&direct, &masked]))
        .map(|time| time.speed_of(TLS_BYTES));
    table.compare("HTTPS from a secret's host, masked", masked, ("direct", direct), Goal::None);
}

pub fn measure_connections(table: &mut Table) {
    let fixture = &create_network_fixture();
    for (name, host) in [("by name", "bench.test"), ("to `localhost:PORT`", "localhost")] {
        for (mode, job) in [("blocking", "connect"), ("non-blocking", "connect-nonblocking")] {
            let [unsandboxed, helper, userns] =
                measure_client(fixture, 5, &format!("{job} {host}:7000 300"));
            let direct = ("direct", unsandboxed);
            let goal = Goal::Adds(0.5e-3);
            let title = format!("A {mode} connection {name}, with one exchange");
            table.compare(title, helper, direct, goal);
            table.compare("The same, `--via userns`", userns, direct, goal);
        }
    }
    measure_startup(table, fixture);
}

fn measure_startup(table: &mut Table, fixture: &Fixture) {
    let run = |flags: &str| fixture.spawn(flags).into_workload();
    let [baseline, net, userns, userns_net, secret] = run_as_caller(|| {
        let userns = [run("--via userns"), run(&format!("--via userns {NET}"))];
        let secret = run(&format!("{NET} --secret TOKEN"));
        measure_medians(100, [&run(""), &run(NET), &userns[0], &userns[1], &secret])
    });
    table.compare("Start to exit with `--net`", net, ("without", baseline), Goal::Adds(1e-3));
    table.compare("The same, `--via userns`", userns_net, ("without", userns), Goal::Adds(1e-3));
    table.compare("With `--secret` too, on a software TPM", secret, ("without", net), Goal::None);
}

/// Responds to every request with [`TLS_BYTES`] of text.
fn serve_tls(listener: &TcpListener, identity: &CertifiedKey<KeyPair>) -> io::Result<()> {
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    #[allow(deprecated, reason = "ring is what egress uses, and needs no other build")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![identity.cert.der().clone()], key.into());
    let config = Arc::new(config.unwrap());
    loop {
        let session = ServerConnection::new(config.clone()).unwrap();
        let mut stream = StreamOwned::new(session, listener.accept()?.0);
        BufReader::new(&mut stream).lines().map_while(Result::ok).find(String::is_empty);
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {TLS_BYTES}\r\n\r\n")?;
        write_text(&mut stream, TLS_BYTES)?;
    }
}
