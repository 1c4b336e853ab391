//! The overhead of a sandbox, and of a deny inside its workspace, on file-heavy workloads.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use crate::fixture::{Fixture, run_as_caller};
use crate::measure::measure_medians;
use crate::table::{Goal, Table};

pub const BUILD_COMMAND: &str = "make --always-make --silent";

const GLOBS: &str = "**/.env **/.env.* *.pem *.key *.p12 *.pfx **/id_rsa **/id_ed25519 **/.npmrc \
    **/.pypirc **/.netrc **/secrets/** **/*.sqlite **/credentials.json **/*.tfstate";

/// Calls `create_file` for `count` files under `root`, in directories of 100 that are three levels
/// deep.
pub fn create_file_tree(root: &Path, count: usize, create_file: impl Fn(&Path, usize)) {
    for hundred in 0..count / 100 {
        let directory = root.join(format!("src/part{}/module{hundred}", hundred / 10));
        fs::create_dir_all(&directory).unwrap();
        (0..100).for_each(|index| {
            create_file(&directory.join(format!("file{index}.c")), hundred * 100 + index)
        });
    }
}

/// Writes 1 to 7 kB of C to `path`. One file in 500 contains "needle".
pub fn write_source_file(path: &Path, number: usize) {
    let line = format!("static int value_{number}(int input) {{ return input + 1; }}\n");
    let needle = if number.is_multiple_of(500) { "// needle\n" } else { "" };
    fs::write(path, line.repeat(20 + number % 100) + needle).unwrap();
}

/// Times `command` on each backend, with and without a deny, in directories that `fill` fills.
fn measure_each_backend(
    table: &mut Table,
    rounds: usize,
    command: &str,
    max_ratio: f64,
    fill: fn(&Path),
) {
    let fixture = Fixture::new();
    let baseline = fixture.workspace.path("baseline");
    let repository = fixture.repository();
    let run = |flags: &str, directory: &Path| {
        fixture
            .ravelin(&format!("run {flags} -- {command}"))
            .in_directory(directory)
            .into_workload()
    };
    let confined = || {
        let mut command = fixture.unsandboxed(command).in_directory(&baseline).command();
        ravelin::Sandbox::new().write(&baseline).confine(command.env("TMPDIR", &baseline)).unwrap();
        assert!(command.stdout(Stdio::null()).status().unwrap().success());
    };
    let [unsandboxed, figures @ ..] = run_as_caller(|| {
        fs::create_dir(&baseline).unwrap();
        fill(&baseline);
        fill(&repository);
        measure_medians(
            rounds,
            [
                &fixture.unsandboxed(command).in_directory(&baseline).into_workload(),
                &run("", &baseline),
                &run("", &repository),
                &run("--via userns", &baseline),
                &run("--via landlock", &baseline),
                &confined,
                &run("--deny **/.env", &baseline),
                &run("--deny **/.env --via userns", &baseline),
                &run("--deny **/.env --via landlock", &baseline),
            ],
        )
    });
    let rows = [
        ("Through the helper", 1.1),
        ("The same, in a git workspace", 1.1),
        ("`--via userns`", 1.1),
        ("`--via landlock`", 1.1),
        ("The library's `confine`", 1.1),
        ("With `--deny '**/.env'`, through the helper", max_ratio),
        ("With the deny, `--via userns`", max_ratio),
        ("With the deny, `--via landlock`", max_ratio),
    ];
    for ((name, max_ratio), figure) in rows.into_iter().zip(figures) {
        table.compare(name, figure, ("unsandboxed", unsandboxed), Goal::AtMost(max_ratio));
    }
}

pub fn measure_grep(table: &mut Table) {
    measure_each_backend(table, 25, "grep -r needle src", 3.0, |root| {
        create_file_tree(root, 8000, write_source_file);
    });
}

pub fn measure_build(table: &mut Table) {
    measure_each_backend(table, 9, BUILD_COMMAND, 1.15, create_c_project);
}

/// Writes the sources and the Makefile that [`BUILD_COMMAND`] builds into `root`.
pub fn create_c_project(root: &Path) {
    let headers = ["errno", "math", "pthread", "stdio", "stdlib", "string", "unistd"];
    let includes = headers.map(|name| format!("#include <{name}.h>\n")).concat();
    for unit in 0..8 {
        let function = |number| {
            format!(
                "int f{unit}_{number}(const char *text) {{ int sum = {number};\n\
                     while (*text) sum = sum * 31 + *text++;\nreturn printf(\"%d\", sum); }}\n"
            )
        };
        let functions: String = (0..20).map(function).collect();
        fs::write(root.join(format!("unit{unit}.c")), includes.clone() + &functions).unwrap();
    }
    fs::write(root.join("main.c"), "int main(void) { return 0; }\n").unwrap();
    let rules = "CFLAGS = -O2\nmain: $(patsubst %.c,%.o,$(wildcard *.c))\n";
    fs::write(root.join("Makefile"), rules).unwrap();
}

pub fn measure_globs(table: &mut Table) {
    let fixture = Fixture::new();
    let flags: String = GLOBS.split_whitespace().map(|glob| format!("--deny {glob} ")).collect();
    let [none, with_denies, peer] = run_as_caller(|| {
        create_file_tree(&fixture.workspace.path("."), 250_000, |path, _| {
            drop(File::create(path).unwrap())
        });
        rustix::fs::syncfs(File::open(fixture.workspace.path(".")).unwrap()).unwrap();
        let [none, with_denies] = ["", &flags].map(|flags| fixture.spawn(flags).into_workload());
        measure_medians(150, [&none, &with_denies, &fixture.bubblewrap("").into_workload()])
    });
    table.compare("Start to exit", with_denies, ("no deny", none), Goal::Adds(1e-3));
    table.compare("The same", with_denies, ("bubblewrap", peer), Goal::Faster(1.0));
}
