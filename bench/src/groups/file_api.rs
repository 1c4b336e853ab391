//! A session's file API, against the caller's own reads and writes of the same file.

use std::fs::{self, File};

use ravelin::WriteOptions;

use crate::client::{read_exactly, write_text};
use crate::fixture::{Fixture, parse_proc_size, run_as_caller};
use crate::measure::{Times, measure_medians, measure_seconds, run_interleaved};
use crate::table::{Figure, Goal, Table};

const FILE_BYTES: u64 = 1_000_000_000;
const GOAL_BYTES_PER_SECOND: f64 = 500e6;
const MAX_MEMORY_BYTES: f64 = 16e6;

fn read_own_memory(key: &str) -> f64 {
    parse_proc_size(&fs::read_to_string("/proc/self/status").unwrap(), key)
}

pub fn measure_file_api(table: &mut Table) {
    let fixture = Fixture::new();
    let directory = fixture.workspace.path(".");
    let path = directory.join("large");
    // This resets the peak resident set size.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let initial_memory = read_own_memory("VmRSS:");
    for (label, deny) in [("no deny", None), ("under a deny", Some(".env"))] {
        let mut sandbox = fixture.library(&directory);
        deny.into_iter().fold(&mut sandbox, ravelin::Sandbox::deny);
        let (samples, [stat]) = run_as_caller(|| {
            let session = sandbox.start("file-api").unwrap();
            let files = session.files();
            let transfer = |index| {
                let is_native = index == 0;
                let write = measure_seconds(|| {
                    if is_native {
                        return write_text(File::create(&path).unwrap(), FILE_BYTES).unwrap();
                    }
                    let mut writer = files.create(&path, WriteOptions::default()).unwrap();
                    write_text(&mut writer, FILE_BYTES).unwrap();
                    writer.finish().unwrap();
                });
                let read = measure_seconds(|| match is_native {
                    true => read_exactly(File::open(&path).unwrap(), FILE_BYTES),
                    false => read_exactly(files.open(&path, 0).unwrap(), FILE_BYTES),
                });
                fs::remove_file(&path).unwrap();
                [write, read]
            };
            let samples: [Vec<_>; 2] = run_interleaved(3, transfer);
            let stat = measure_medians(100, [&|| drop(files.stat(&directory).unwrap())]);
            session.stop().unwrap();
            (samples, stat)
        });
        for (index, verb) in ["Write", "Read"].into_iter().enumerate() {
            let [native, ravelin_figure] = samples.each_ref().map(|times| {
                Times::from_iter(times.iter().map(|pair| pair[index])).median().speed_of(FILE_BYTES)
            });
            let goal = Goal::Reaches(GOAL_BYTES_PER_SECOND);
            table.compare(
                format!("{verb} 1 GB, {label}"),
                ravelin_figure,
                ("unsandboxed", native),
                goal,
            );
        }
        table.add_figure(format!("One `stat`, {label}"), stat, Goal::None);
    }
    let growth = Figure::bytes(read_own_memory("VmHWM:") - initial_memory);
    table.add_figure("Growth of the caller's peak memory", growth, Goal::Under(MAX_MEMORY_BYTES));
}
