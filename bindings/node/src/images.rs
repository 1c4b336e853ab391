//! The caller's image cache.

use napi_derive::napi;
use ravelin::ImageCache;
use serde_json::json;

use crate::failure::{Fallible, run_blocking};

#[napi]
pub async fn pull_image(reference: String) -> Fallible<String> {
    run_blocking(move || Ok(json!(ImageCache::new().pull(&reference)?).to_string())).await
}

#[napi]
pub async fn import_image(path: String, name: Option<String>) -> Fallible<String> {
    run_blocking(move || Ok(json!(ImageCache::new().import(&path, name.as_deref())?).to_string()))
        .await
}

#[napi]
pub async fn list_images() -> Fallible<String> {
    run_blocking(|| Ok(json!(ImageCache::new().list()?).to_string())).await
}

#[napi]
pub async fn remove_image(source: String) -> Fallible<()> {
    run_blocking(move || ImageCache::new().remove(&source)).await
}
