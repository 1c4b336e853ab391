//! The Python and Node packages, each measured by a script in its own language.

use std::collections::HashMap;
use std::process::Stdio;
use std::{env, fs};

use crate::fixture::{Fixture, run_as_caller};
use crate::options::get_options;
use crate::table::{Figure, Goal, Table};

const ROUND_COUNT: usize = 1000;

struct Language {
    name: &'static str,
    interpreter: &'static str,
    script_name: &'static str,
    script: &'static str,
    /// The language's own way to run a command.
    native_call: &'static str,
}

const LANGUAGES: [Language; 2] = [
    Language {
        name: "Python",
        interpreter: "python3",
        script_name: "bindings.py",
        script: include_str!("bindings.py"),
        native_call: "`subprocess.run`",
    },
    Language {
        name: "Node",
        interpreter: "node",
        script_name: "bindings.mjs",
        script: include_str!("bindings.mjs"),
        native_call: "`execFile`",
    },
];

fn run_script(fixture: &Fixture, language: &Language) -> HashMap<String, f64> {
    let round_count = get_options().max_rounds.map_or(ROUND_COUNT, |count| count.get());
    let script_path = fixture.workspace.path(language.script_name);
    fs::write(&script_path, language.script).unwrap();
    let line = fixture.unsandboxed(language.interpreter).args([&script_path]);
    let mut command = line.args([round_count.min(ROUND_COUNT).to_string()]).command();
    for name in ["RAVELIN_BIN", "RAVELIN_PACKAGES"] {
        command.env(name, env::var_os(name).expect("scripts/bench sets it"));
    }
    let output = run_as_caller(|| command.stderr(Stdio::inherit()).output().unwrap());
    assert!(output.status.success(), "{}: {}", language.script_name, output.status);
    parse_figures(&String::from_utf8_lossy(&output.stdout))
}

/// Parses a flat JSON object of numbers.
fn parse_figures(object: &str) -> HashMap<String, f64> {
    let entries = object.split([',', '}']).filter_map(|entry| entry.split_once(':'));
    let parse_entry = |(key, value): (&str, &str)| {
        (key.trim_matches(['{', ' ', '"']).into(), value.trim().parse().unwrap())
    };
    entries.map(parse_entry).collect()
}

pub fn measure_packages(table: &mut Table) {
    let fixture = Fixture::new();
    for language in &LANGUAGES {
        let figures = run_script(&fixture, language);
        let name = language.name;
        table.compare(
            format!("{name}: `/bin/true` in a session"),
            Figure::seconds(figures["session_seconds"]),
            (language.native_call, Figure::seconds(figures["native_seconds"])),
            Goal::AtMost(1.5),
        );
        for (label, key) in
            [("writing", "write_bytes_per_second"), ("reading", "read_bytes_per_second")]
        {
            let speed = Figure::seconds(1.0).speed_of(figures[key] as u64);
            table.add_figure(format!("{name}: {label} 1 GB"), speed, Goal::Reaches(500e6));
        }
        table.add_figure(
            format!("{name}: growth of the peak RSS during both"),
            Figure::bytes(figures["rss_growth_bytes"]),
            Goal::Under(100e6),
        );
        table.add_figure(
            format!("{name}: 500 sessions at once from one event loop, with a command in each"),
            Figure::seconds(figures["concurrent_sessions_seconds"]),
            Goal::None,
        );
    }
    table.note("The sessions are on `userns`.");
}
