//! Downloads: whole and right, or not in the cache at all.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::mock_hub::{Answer, COMMIT, Files, Hub, MODEL, Request};
use crate::support::*;

const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";

struct Download {
    hub: Hub,
    scene: Scene,
}

impl Download {
    fn of(files: Files) -> Self {
        Self { hub: Hub::serving(files), scene: Scene::empty() }
    }

    fn llama() -> Self {
        Self::of(contents(LLAMA.as_ref()))
    }

    fn inspect(&self) -> Command {
        self.inspect_at(MODEL)
    }

    fn inspect_at(&self, id: &str) -> Command {
        let mut command = microscale();
        command.args(["inspect", id]).env_clear().current_dir(&self.scene.source);
        command.env("HOME", self.scene.root.path()).env("HF_ENDPOINT", &self.hub.endpoint);
        command
    }

    fn snapshot(&self) -> PathBuf {
        self.scene.path(".cache/huggingface/hub/models--org--tiny/snapshots").join(COMMIT)
    }

    fn spoil(&self, file: &'static str, mut answer: impl FnMut() -> Answer + Send + 'static) {
        self.hub.behave(move |ask| if ask.file() == Some(file) { answer() } else { Answer::Usual });
    }

    fn requests_for(&self, file: &str) -> Vec<Request> {
        self.hub.requests().into_iter().filter(|ask| ask.file() == Some(file)).collect()
    }

    #[track_caller]
    fn assert_whole(&self, command: &mut Command) {
        let (status, text) = run(command);
        assert!(status == 0 && !text.contains("warning"), "{text}");
        assert!(contents(&self.snapshot()) == contents(LLAMA.as_ref()));
    }

    #[track_caller]
    fn assert_refused(&self, command: &mut Command, words: &str) {
        let (status, text) = run(command);
        assert!(status == 1 && text.contains(MODEL) && text.contains(words), "{text}");
        assert!(!self.snapshot().exists());
    }
}

#[test]
fn a_model_is_fetched_once_and_without_its_second_copies() {
    let mut files = contents(LLAMA.as_ref());
    files.extend(["pytorch_model.bin", "onnx/model.onnx"].map(|name| (name.into(), vec![1])));
    let download = Download::of(files);
    download.assert_whole(&mut download.inspect());
    download.hub.requests();
    download.assert_whole(&mut download.inspect());
    assert_eq!(download.hub.requests().len(), 1);
}

#[test]
fn of_a_pipeline_one_edition_of_each_component_is_fetched() {
    let needed = contents(&crate::pipelines::pipeline().source);
    let copies = [
        "flux1-dev.safetensors",
        "text_encoder/model.fp16.safetensors",
        "vae/diffusion_pytorch_model.bin",
    ];
    let mut files = needed.clone();
    files.extend(copies.map(|name| (name.into(), vec![1; 9000])));
    let download = Download::of(files);
    assert_eq!(run(&mut download.inspect()).0, 0);
    assert!(contents(&download.snapshot()) == needed);
}

#[test]
fn a_pickle_is_fetched_where_there_is_nothing_else() {
    let pickle = fs::read("fixtures/pickles/zipped.bin").unwrap();
    let download = Download::of([("pytorch_model.bin".into(), pickle)].into());
    let (status, text) = run(&mut download.inspect());
    assert!(status == 0 && text.contains("model.strided.weight"), "{text}");
}

#[test]
fn what_is_not_the_file_never_reaches_the_cache() {
    let download = Download::llama();
    for (status, words) in [(503, "503"), (429, "429"), (404, "gated"), (418, "418")] {
        download.spoil(TOKENIZER, move || Answer::refusal(status));
        download.assert_refused(&mut download.inspect(), words);
    }
    for file in [TOKENIZER, WEIGHTS] {
        let len = contents(LLAMA.as_ref())[file].len();
        let download = Download::llama();
        download.spoil(file, move || Answer::Other(200, String::new(), vec![b' '; len]));
        download.assert_refused(&mut download.inspect(), "hash");
    }
    download.hub.behave(|_| Answer::Usual);
    download.assert_whole(&mut download.inspect());
}

#[test]
fn passing_faults_are_retried() {
    let download = Download::llama();
    let short = Answer::Other(200, String::new(), b"{}".into());
    let mut faults = [short, Answer::Silence, Answer::refusal(502)].into_iter();
    download.spoil(TOKENIZER, move || faults.next().unwrap_or(Answer::Usual));
    download.assert_whole(download.inspect().env("HF_HUB_DOWNLOAD_TIMEOUT", "1"));
}

#[test]
fn a_download_goes_on_from_where_it_broke_off() {
    let download = Download::llama();
    let mut faults = [Answer::Cut(5000), Answer::refusal(400)].into_iter();
    download.spoil(WEIGHTS, move || faults.next().unwrap_or(Answer::Cut(20_000)));
    download.assert_refused(&mut download.inspect(), WEIGHTS);
    download.assert_whole(&mut download.inspect());
    let starts: Vec<_> = download.requests_for(WEIGHTS).iter().map(Request::start).collect();
    assert_eq!(starts[..4], [0, 5000, 5000, 25_000]);
}

#[test]
fn a_cached_model_serves_offline_and_says_what_it_lacks() {
    let download = Download::llama();
    download.assert_refused(download.inspect().env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE");
    download.assert_whole(&mut download.inspect());
    download.hub.behave(|_| Answer::refusal(503));
    download.assert_whole(&mut download.inspect());

    download.hub.requests();
    fs::remove_file(download.snapshot().join(TOKENIZER)).unwrap();
    for (name, value) in [("HF_HUB_OFFLINE", "true"), ("TRANSFORMERS_OFFLINE", "Yes")] {
        let (status, text) = run(download.inspect().env(name, value));
        assert!(status == 0 && text.contains("only in part") && text.contains(TOKENIZER), "{text}");
    }
    assert!(download.hub.requests().is_empty());
}

#[test]
fn the_cache_is_where_the_variables_put_it() {
    let download = Download::llama();
    for (name, value, folder) in [
        ("HF_HOME", "~/a", "a/hub"),
        ("HF_HUB_CACHE", "$HOME/b", "b"),
        ("XDG_CACHE_HOME", "~/c", "c/huggingface/hub"),
    ] {
        assert_eq!(run(download.inspect().env(name, value)).0, 0);
        let noted = download.scene.path(folder).join("models--org--tiny/refs/main");
        assert_eq!(fs::read_to_string(noted).unwrap(), COMMIT);
    }
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let download = Download::llama();
    let store = Hub::serving(contents(LLAMA.as_ref()));
    let elsewhere = store.endpoint.clone();
    download.hub.behave(move |ask| {
        let place = match ask.path.strip_prefix("/moved") {
            None => format!("/moved{}", ask.path),
            Some(path) => format!("{elsewhere}{path}"),
        };
        Answer::Other(302, format!("Location: {place}\r\n"), Vec::new())
    });
    download.assert_whole(download.inspect().env("HF_TOKEN", "made-up\n"));
    let token = |ask: &Request| ask.headers.get("authorization").cloned();
    assert!(download.hub.requests().iter().all(|ask| token(ask).unwrap() == "Bearer made-up"));
    assert!(store.requests().iter().all(|ask| token(ask).is_none()));

    fs::write(download.scene.path(".cache/huggingface/token"), "saved\r\n").unwrap();
    download.assert_whole(&mut download.inspect());
    assert_eq!(token(&download.hub.requests()[0]).unwrap(), "Bearer saved");
}

#[test]
fn a_name_that_leads_out_of_the_cache_is_refused() {
    let mut files = contents(LLAMA.as_ref());
    files.insert("../../escaped".into(), vec![1]);
    let download = Download::of(files);
    download.assert_refused(&mut download.inspect(), "outside");
}

#[test]
fn a_file_or_a_folder_is_fetched_without_the_rest() {
    let scene = Scene::copy_of(LLAMA);
    let split = microscale::Target::new(scene.out.join("m.gguf")).max_shard_size(30_000);
    let first = PathBuf::from(scene.quantize_to(split, microscale::Format::MXFP4).unwrap().output);
    let under = |folder: &str, files: Files| -> Files {
        files.into_iter().map(|(name, bytes)| (format!("{folder}/{name}"), bytes)).collect()
    };
    let [ggufs, model] =
        [under("q4", contents(&scene.out)), under("small", contents(LLAMA.as_ref()))];
    let all: Files =
        [ggufs.clone(), model.clone(), contents(LLAMA.as_ref())].into_iter().flatten().collect();

    let part = format!("q4/{}", first.file_name().unwrap().display());
    for (path, expected) in [(&*part, &ggufs), ("q4", &ggufs), ("small/", &model)] {
        let download = Download::of(all.clone());
        for is_offline in ["0", "1"] {
            let mut command = download.inspect_at(&format!("{MODEL}/{path}@main"));
            let (status, text) = run(command.env("HF_HUB_OFFLINE", is_offline));
            assert!(status == 0 && contents(&download.snapshot()) == *expected, "{path}: {text}");
        }
    }
    let download = Download::of(all);
    download
        .assert_refused(&mut download.inspect_at(&format!("{MODEL}/large")), "no file or folder");
}

#[test]
fn a_spent_quota_is_waited_for_unless_that_takes_too_long() {
    let limited = |seconds| {
        Answer::Other(
            429,
            format!("RateLimit: \"api\";r=9;t=900, \"resolvers\";r=0;t={seconds}\r\n"),
            Vec::new(),
        )
    };
    let download = Download::llama();
    download.spoil(TOKENIZER, move || limited(900));
    download.assert_refused(&mut download.inspect(), "429");
    assert_eq!(download.requests_for(TOKENIZER).len(), 1);

    let mut faults = [limited(0)].into_iter();
    download.spoil(TOKENIZER, move || faults.next().unwrap_or(Answer::Usual));
    download.assert_whole(&mut download.inspect());
}

#[test]
fn nothing_goes_past_a_proxy() {
    let download = Download::llama();
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = proxy.local_addr().unwrap();
    std::thread::spawn(move || proxy.incoming().for_each(drop));
    for (name, scheme) in [("all_proxy", "socks5h"), ("https_proxy", "gopher")] {
        download.assert_refused(download.inspect().env(name, format!("{scheme}://{address}")), "");
    }
    assert!(download.hub.requests().is_empty());
}
