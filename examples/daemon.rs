//! An agent daemon. Each connection is a task with its own workspace and session. Each input line
//! is a shell command, and each response is a line of JSON.
//!
//!     example-daemon SOCKET DIRECTORY

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use ravelin::{Helper, Sandbox};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

type Result = std::result::Result<(), Box<dyn Error + Send + Sync>>;

#[tokio::main]
async fn main() -> Result {
    let arguments = Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from));
    let [socket, directory] = &arguments[..] else {
        return Err("usage: example-daemon SOCKET DIRECTORY".into());
    };

    // Clones of one handle share their connections.
    let helper = Helper::new();
    let trust = helper.status_async().await?.trust?;
    let listener = UnixListener::bind(socket)?;
    println!("serving as kind {}", trust.kind);

    for number in 0.. {
        let (client, _) = listener.accept().await?;
        let name = format!("task-{}-{number}", std::process::id());
        let helper = helper.clone();
        let workspace = directory.join(&name);
        tokio::spawn(async move {
            if let Err(error) = serve(client, &helper, &name, workspace).await {
                eprintln!("{name}: {error}");
            }
        });
    }
    Ok(())
}

async fn serve(mut client: UnixStream, helper: &Helper, name: &str, workspace: PathBuf) -> Result {
    std::fs::create_dir(&workspace)?;
    let mut sandbox = Sandbox::new();
    sandbox.helper(helper).write(&workspace).current_dir(&workspace);
    sandbox.timeout(Duration::from_secs(120));
    // The session terminates when this function returns, or when the daemon exits.
    let session = sandbox.start_async(name).await?;

    let (scripts, mut responses) = client.split();
    let mut scripts = BufReader::new(scripts).lines();
    while let Some(script) = scripts.next_line().await? {
        let mut command = session.command("sh");
        let output = command.args(["-c", &script]).max_output(64 << 10).output_async().await?;
        let response = json!({
            "code": output.exit.code(),
            "stdout": String::from_utf8_lossy(&output.stdout),
            "stderr": String::from_utf8_lossy(&output.stderr),
            "denials": output.exit.denials,
        });
        responses.write_all(format!("{response}\n").as_bytes()).await?;
    }
    Ok(())
}
