//! An HTTP server on the loopback interface, with canned responses.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

#[derive(Default)]
struct State {
    responses: HashMap<String, Vec<u8>>,
    request_count: usize,
}

/// Responds with 404 to any path that has no response set.
pub struct HttpServer {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl HttpServer {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = server.state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let mut state = state.lock().unwrap();
                state.request_count += 1;
                let response = state.responses.get(head[0].split(' ').nth(1).unwrap());
                // The client closes the connection if the response is too long.
                let _ =
                    stream.write_all(response.map_or(b"HTTP/1.0 404 No\r\n\r\n", |bytes| bytes));
            }
        });
        server
    }

    pub fn get_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    /// `head` is the status, followed by any headers.
    pub fn set_response(&self, path: &str, head: &str, body: &[u8]) {
        let head = format!("HTTP/1.0 {head}\r\nContent-Length: {}\r\n\r\n", body.len());
        self.state.lock().unwrap().responses.insert(path.into(), [head.as_bytes(), body].concat());
    }

    pub fn get_request_count(&self) -> usize {
        self.state.lock().unwrap().request_count
    }
}
