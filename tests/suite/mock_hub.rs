//! A server of our own that answers as the Hub does, for one model, unless it is told otherwise.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const MODEL: &str = "org/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    /// The name of the file that it asks for.
    pub fn file(&self) -> Option<&str> {
        Some(self.path.split_once(&format!("/resolve/{COMMIT}/"))?.1)
    }

    pub fn start(&self) -> usize {
        let range = self.headers.get("range").and_then(|range| range.strip_prefix("bytes="));
        range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap())
    }
}

pub enum Answer {
    Usual,
    /// A status, lines of headers, and a body.
    Other(u16, String, Vec<u8>),
    /// The usual one, which ends after this many bytes of its body.
    Cut(usize),
    Silence,
}

impl Answer {
    pub fn refusal(status: u16) -> Self {
        Self::Other(status, "Retry-After: 0\r\n".into(), b"<html>later</html>".into())
    }
}

type Behaviour = Box<dyn FnMut(&Request) -> Answer + Send>;

struct State {
    behaviour: Behaviour,
    requests: Vec<Request>,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serving(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = State { behaviour: Box::new(|_| Answer::Usual), requests: Vec::new() };
        let hub = Self { endpoint, state: Arc::new(Mutex::new(state)) };
        let state = hub.state.clone();
        let files = Arc::new(files);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                let files = files.clone();
                thread::spawn(move || serve(stream, &state, &files));
            }
        });
        hub
    }

    pub fn behave(&self, behaviour: impl FnMut(&Request) -> Answer + Send + 'static) {
        self.state.lock().unwrap().behaviour = Box::new(behaviour);
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, files: &Files) {
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let path = lines.next().unwrap().split(' ').nth(1).unwrap().to_owned();
    let header = |line: String| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.into()));
    let request = Request { path, headers: lines.map_while(header).collect() };
    let answer = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        (state.behaviour)(&request)
    };
    let sent = if let Answer::Cut(len) = answer { len } else { usize::MAX };
    let (status, headers, body) = match answer {
        Answer::Silence => return drop(stream.read(&mut [0])),
        Answer::Other(status, headers, body) => (status, headers, body),
        Answer::Usual | Answer::Cut(_) => {
            let status = if request.start() > 0 { 206 } else { 200 };
            (status, String::new(), usual_body(&request, files))
        }
    };
    let len = body.len();
    let head = format!(
        "HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}Content-Length: {len}\r\n\r\n"
    );
    _ = stream.write_all(&[head.as_bytes(), &body[..sent.min(len)]].concat());
}

fn usual_body(request: &Request, files: &Files) -> Vec<u8> {
    if let Some(name) = request.file() {
        return files[name][request.start()..].to_vec();
    }
    if !request.path.contains("/tree/") {
        return json!({"sha": COMMIT}).to_string().into();
    }
    let entry = |(name, bytes): (&String, &Vec<u8>)| {
        let in_git = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
        let oid = hash(&SHA1_FOR_LEGACY_USE_ONLY, &in_git);
        let lfs = name.ends_with(".safetensors").then(|| json!({"oid": hash(&SHA256, bytes)}));
        json!({"type": "file", "path": name, "size": bytes.len(), "oid": oid, "lfs": lfs})
    };
    json!(files.iter().map(entry).collect::<Vec<_>>()).to_string().into()
}

fn hash(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
