//! The caller's image cache. Each task returns `ravelin.ImageInfo` records as JSON.

use pyo3::prelude::*;
use ravelin::ImageCache;

use crate::task::Task;

fn spawn(
    call: impl FnOnce(ImageCache) -> ravelin::Result<Vec<ravelin::ImageInfo>> + Send + 'static,
) -> PyResult<Task> {
    Task::spawn_blocking(move || {
        let images = call(ImageCache::new())?;
        Ok(serde_json::to_string(&images).expect("an image has only string keys"))
    })
}

#[pyfunction]
pub fn pull_image(reference: String) -> PyResult<Task> {
    spawn(move |cache| Ok(vec![cache.pull(&reference)?]))
}

#[pyfunction]
pub fn import_image(path: String, name: Option<String>) -> PyResult<Task> {
    spawn(move |cache| Ok(vec![cache.import(&path, name.as_deref())?]))
}

#[pyfunction]
pub fn list_images() -> PyResult<Task> {
    spawn(|cache| cache.list())
}

#[pyfunction]
pub fn remove_image(source: String) -> PyResult<Task> {
    Task::spawn_blocking(move || ImageCache::new().remove(&source))
}
