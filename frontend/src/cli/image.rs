//! `ravelin image`.

use anyhow::Result;
use ravelin::{ImageCache, ImageInfo};

use crate::exit_code::ExitCode;
use crate::print::{self, escape_control_characters};

/// Manage your cache of container images
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Download an image from its registry, or update it
    Pull {
        /// As in debian:12, or HOST/NAME@sha256:DIGEST
        reference: String,
    },
    /// Unpack an OCI layout, or an archive of `docker save`
    Import {
        #[arg(value_name = "PATH[:TAG]")]
        path: String,
        /// The reference to store it under. Without one, it is known by its path
        name: Option<String>,
    },
    /// List the cached images
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove images, and the layers that nothing else uses
    Remove {
        #[arg(required = true, value_name = "REFERENCE|PATH")]
        names: Vec<String>,
    },
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let mut cache = ImageCache::new();
        cache.show_progress(true);
        let format_name = |image: ImageInfo| format!("{}\n", escape_control_characters(image.name));
        let text = match self.action {
            Action::Pull { reference } => format_name(cache.pull(&reference)?),
            Action::Import { path, name } => format_name(cache.import(&path, name.as_deref())?),
            Action::List { json: true } => format!("{:#}\n", serde_json::to_value(cache.list()?)?),
            Action::List { json: false } => format_table(&cache.list()?),
            Action::Remove { names } => {
                names.iter().try_for_each(|name| cache.remove(name))?;
                String::new()
            }
        };
        print::write_stdout(&text)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn format_table(images: &[ImageInfo]) -> String {
    let width = images.iter().map(|image| image.name.len()).fold(4, usize::max);
    let mut text = format!("{:width$}  {:12}  {:>10}\n", "NAME", "ID", "SIZE");
    for ImageInfo { name, id, size, .. } in images {
        let [name, id] = [name, id.trim_start_matches("sha256:")].map(escape_control_characters);
        text += &format!("{name:width$}  {id:12.12}  {:>7.1} MB\n", *size as f64 / 1e6);
    }
    text
}
