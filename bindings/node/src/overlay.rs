//! Overlays. Every call of the library blocks on the disk.

use std::path::PathBuf;

use napi::bindgen_prelude::Buffer;
use napi_derive::napi;
use ravelin::OverlayInfo;
use serde_json::{Value, json};

use crate::failure::{Fallible, run_blocking};

#[napi(object)]
pub struct ApplyOptions {
    pub paths: Option<Vec<String>>,
    pub exclude: Option<Vec<String>>,
    pub allow: Option<Vec<String>>,
    pub force: Option<bool>,
}

fn convert_paths(paths: Option<Vec<String>>) -> Vec<PathBuf> {
    paths.into_iter().flatten().map(PathBuf::from).collect()
}

fn convert_info(info: &OverlayInfo) -> Value {
    let trees = Vec::from_iter(info.trees.iter().map(|path| path.to_string_lossy()));
    json!({"name": info.name, "trees": trees, "snapshots": info.snapshots, "is_in_use": info.is_in_use})
}

#[napi]
pub async fn list_overlays() -> Fallible<String> {
    run_blocking(|| {
        Ok(Value::from_iter(ravelin::Overlay::list()?.iter().map(convert_info)).to_string())
    })
    .await
}

/// An overlay's name. Each method opens the overlay.
#[napi]
pub struct Overlay {
    name: String,
}

impl Overlay {
    async fn call<T: Send + 'static>(
        &self,
        method: impl FnOnce(ravelin::Overlay) -> ravelin::Result<T> + Send + 'static,
    ) -> Fallible<T> {
        let name = self.name.clone();
        run_blocking(move || method(ravelin::Overlay::open(&name)?)).await
    }
}

#[napi]
impl Overlay {
    #[napi(constructor)]
    pub fn new(name: String) -> Self {
        Self { name }
    }

    #[napi]
    pub async fn create(&self) -> Fallible<()> {
        let name = self.name.clone();
        run_blocking(move || ravelin::Overlay::create(&name).map(drop)).await
    }

    #[napi]
    pub async fn get_info(&self) -> Fallible<String> {
        self.call(|overlay| Ok(convert_info(&overlay.get_info()?).to_string())).await
    }

    #[napi]
    pub async fn snapshot(&self, tag: String) -> Fallible<()> {
        self.call(move |overlay| overlay.snapshot(&tag)).await
    }

    #[napi]
    pub async fn restore(&self, tag: String) -> Fallible<()> {
        self.call(move |overlay| overlay.restore(&tag)).await
    }

    #[napi]
    pub async fn remove_snapshot(&self, tag: String) -> Fallible<()> {
        self.call(move |overlay| overlay.remove_snapshot(&tag)).await
    }

    #[napi]
    pub async fn fork(&self, new_name: String) -> Fallible<()> {
        self.call(move |overlay| overlay.fork(&new_name).map(drop)).await
    }

    #[napi]
    pub async fn discard(&self) -> Fallible<()> {
        self.call(ravelin::Overlay::discard).await
    }

    #[napi]
    pub async fn diff(&self) -> Fallible<String> {
        self.call(|overlay| Ok(json!(overlay.diff()?.changes).to_string())).await
    }

    #[napi]
    pub async fn create_patch(&self, paths: Option<Vec<String>>) -> Fallible<Buffer> {
        self.call(move |overlay| {
            let mut patch = Vec::new();
            overlay.write_patch(&convert_paths(paths), &mut patch)?;
            Ok(patch.into())
        })
        .await
    }

    #[napi]
    pub async fn apply(&self, options: ApplyOptions) -> Fallible<String> {
        let options = ravelin::ApplyOptions {
            paths: convert_paths(options.paths),
            exclude: convert_paths(options.exclude),
            allow: convert_paths(options.allow),
            force: options.force == Some(true),
        };
        self.call(move |overlay| Ok(json!(overlay.apply(&options)?.changes).to_string())).await
    }

    #[napi]
    pub async fn undo(&self, force: bool) -> Fallible<()> {
        self.call(move |overlay| overlay.undo(force)).await
    }
}
