//! The tools of a server with an overlay. None applies it: that is the user's decision.

use std::path::{Component, PathBuf};

use ravelin::{Error, Overlay, Sandbox};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::{schemars, tool, tool_router};
use serde::Deserialize;

use crate::bounded_text::BoundedText;
use crate::server::{Server, ToolResult, format_error};

/// The overlay of the server's session.
#[derive(Clone)]
pub struct SessionOverlay {
    overlay: Overlay,
    /// Its directories that the session can write. The session's rules are not recorded for any other,
    /// so a diff there could show a file that is denied or not granted.
    trees: Vec<PathBuf>,
}

impl SessionOverlay {
    /// Opens the overlay `name`, which a session of `sandbox` has mounted.
    pub fn open(sandbox: &Sandbox, name: &str) -> ravelin::Result<Self> {
        let overlay = Overlay::open(name)?;
        let mut trees = Vec::new();
        for tree in overlay.get_info()?.trees {
            let explanation = sandbox.explain_path(&tree)?;
            let mut verdicts = explanation.verdicts.iter();
            if !explanation.is_private
                && verdicts.any(|(operation, verdict)| *operation == "write" && verdict.is_ok())
            {
                trees.push(tree);
            }
        }
        Ok(Self { overlay, trees })
    }

    /// Returns `paths`, which must be in `trees`. If there is none, returns the trees that have changes.
    fn select_paths(&self, paths: Vec<PathBuf>) -> ravelin::Result<Vec<PathBuf>> {
        let is_outside = |path: &&PathBuf| {
            path.components().any(|component| component == Component::ParentDir)
                || !self.trees.iter().any(|tree| path.starts_with(tree))
        };
        if let Some(path) = paths.iter().find(is_outside) {
            return Err(Error::Invalid(format!(
                "{path:?} must be an absolute path without \"..\", in one of {:?}",
                self.trees
            )));
        }
        if !paths.is_empty() {
            return Ok(paths);
        }
        let changes = self.overlay.diff()?.changes;
        let has_change = |tree: &&PathBuf| {
            let mut changed_paths =
                changes.iter().flat_map(|change| change.old_path.iter().chain([&change.path]));
            changed_paths.any(|path| path.starts_with(tree))
        };
        Ok(self.trees.iter().filter(has_change).cloned().collect())
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct DiffOverlay {
    /// Returns a patch, instead of a list of the changed files.
    #[serde(default)]
    patch: bool,
    /// Limits the result to these files and directories, written as in that list.
    #[serde(default)]
    paths: Vec<PathBuf>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Snapshot {
    /// The snapshot's name.
    tag: String,
}

#[tool_router(router = create_overlay_router, vis = "pub")]
impl Server {
    /// Shows how the workspace differs from the user's own files. Changes stay in an overlay until
    /// the user applies them.
    #[tool(annotations(read_only_hint = true))]
    async fn diff_overlay(&self, Parameters(parameters): Parameters<DiffOverlay>) -> ToolResult {
        let mut output = BoundedText::new(self.max_output_bytes);
        let text = self.use_overlay(move |session| {
            let paths = session.select_paths(parameters.paths)?;
            match parameters.patch {
                // To the library, no path means all of them.
                _ if paths.is_empty() => {}
                true => session.overlay.write_patch(&paths, &mut output)?,
                false => output.append(session.overlay.diff_paths(&paths)?.to_string().as_bytes()),
            }
            Ok(output.to_string())
        });
        text.await.map(|text| if text.is_empty() { "[no changes]".into() } else { text })
    }

    /// Saves the state of the workspace's files under a tag, replacing any snapshot with that tag.
    #[tool]
    async fn snapshot_overlay(
        &self,
        Parameters(Snapshot { tag }): Parameters<Snapshot>,
    ) -> ToolResult {
        self.use_overlay(move |session| {
            session.overlay.snapshot(&tag).map(|()| format!("saved {tag:?}"))
        })
        .await
    }

    /// Returns the workspace's files to a snapshot, discarding later changes. It does not affect
    /// processes or /tmp.
    #[tool]
    async fn restore_overlay(
        &self,
        Parameters(Snapshot { tag }): Parameters<Snapshot>,
    ) -> ToolResult {
        self.use_overlay(move |session| {
            session.overlay.restore(&tag).map(|()| format!("restored {tag:?}"))
        })
        .await
    }
}

impl Server {
    /// Calls `action` on the blocking pool.
    async fn use_overlay(
        &self,
        action: impl FnOnce(&SessionOverlay) -> ravelin::Result<String> + Send + 'static,
    ) -> ToolResult {
        let overlay = self.overlay.clone().ok_or("the server has no overlay")?;
        let result = tokio::task::spawn_blocking(move || action(&overlay)).await;
        result.map_err(format_error)?.map_err(format_error)
    }
}
