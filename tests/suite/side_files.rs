//! An output has what a loader or a reader of the model needs, and nothing else of its source's.

use microscale::Format;
use serde_json::json;

use crate::pipelines::pipeline;
use crate::support::*;

#[rustfmt::skip]
const NEEDED: &[&str] = &[
    "LICENSE", "NOTICE.txt", "USE_POLICY.md", "licenses/third_party.txt", "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja", "generation_config.json", "normalizer.json",
    "qwen.tiktoken", "source.spm", "2_Dense/config.json", "2_Dense/pytorch_model.bin",
    "speech_tokenizer/model.safetensors", "sparse_linear.pt", "modeling_x.py", "original/params.json",
];
#[rustfmt::skip]
const PRIVATE: &[&str] = &[
    ".env", ".ssh/id_ed25519", ".git/config.json", "2_Dense/.netrc", "id_rsa", "hf_token.txt",
    "notes.md", "photo.png", "chats.txt", "chats.jsonl", "chats.json", "config.yaml", "upload.py",
    "train.py", "zero_to_fp32.py", "slurm-7.out", "train.log", "all_results.json", "args.json",
    "ds_config.json", "wandb/run-1/files/config.json", "runs/events.out.tfevents.1",
    "optimizer.bin", "optimizer.safetensors", "scheduler.pt", "rng_state_3.pth", "latest",
    "random_states_0.pkl", "training_args.bin", "trainer_state.json", "checkpoint-5/config.json",
    "global_step5/mp_rank_00_model_states.pt", "consolidated.safetensors", "original/a.pth",
];

#[test]
fn only_what_is_needed_is_copied_and_the_report_names_both_kinds() {
    let scene = Scene::model(llama_config(), &[dense(UP, &[4, 64])]);
    NEEDED.iter().chain(PRIVATE).for_each(|name| scene.write(name, name));
    let report = scene.quantize(Format::MXFP4).unwrap();

    let mut written = without_card(&scene.out);
    for name in NEEDED {
        assert_eq!(written.remove(*name).as_deref(), Some(name.as_bytes()), "{name}");
        assert!(report.copied_files.contains(&name.to_string()), "{name}");
    }
    assert_eq!(written.keys().collect::<Vec<_>>(), ["config.json", "model.safetensors"]);
    for name in PRIVATE {
        assert!(report.skipped_files.iter().any(|entry| name.starts_with(entry)), "{name}");
    }
    let summary = report.to_string();
    assert!(summary.contains("LICENSE") && summary.contains(".env"), "{summary}");
}

#[test]
fn what_the_card_the_config_and_the_code_refer_to_comes_along() {
    let config = json!({"auto_map": {"AutoModel": "net.Net"}});
    let scene = Scene::model(config, &[dense(UP, &[4, 64])]);
    scene.write("README.md", "![](assets/a%20plot.png) [Bias](bias.md). Tuned on chats.jsonl.");
    scene.write("net.py", "from .layers import Block\nself.upload()");
    scene.write("layers.py", "open('table.csv')");
    let others =
        ["assets/a plot.png", "assets/me.png", "bias.md", "chats.jsonl", "table.csv", "upload.py"];
    others.iter().for_each(|name| scene.write(name, ""));
    let report = scene.quantize(Format::MXFP4).unwrap();
    assert_eq!(report.skipped_files, ["assets/me.png", "chats.jsonl", "upload.py"]);
}

#[test]
fn a_file_of_further_tensors_stays_a_file_of_its_own() {
    let scene = Scene::sharded(llama_config(), &[dense(UP, &[4, 64])]);
    scene.write("mtp.safetensors", file_of(&[dense("mtp.fc.weight", &[4, 32])]));
    scene.quantize(Format::MXFP4).unwrap();
    let [before, after] =
        [scene.open().unwrap(), scene.output()].map(|entry| entry.array("mtp.fc.weight"));
    assert!(scene.out.join("mtp.safetensors").exists() && before.unwrap() == after.unwrap());
}

#[test]
fn a_pipeline_keeps_its_loras_and_embeddings() {
    let scene = pipeline();
    let factors = [dense("a.lora_down.weight", &[64, 64]), dense("a.lora_up.weight", &[64, 64])];
    scene.write("style.safetensors", file_of(&factors));
    scene.write("cat.safetensors", file_of(&[dense("<cat>", &[64])]));
    scene.write("ae.safetensors", file_of(&[dense("decoder.q.weight", &[32, 32])]));
    scene.write("all.safetensors", file_of(&[dense("model.weight", &[128, 64])]));
    let report = scene.quantize(Format::NVFP4).unwrap();
    assert_eq!(report.skipped_files, ["ae.safetensors", "all.safetensors"]);
    assert!(
        ["style", "cat"].iter().all(|name| scene.out.join(format!("{name}.safetensors")).exists())
    );
}

#[cfg(unix)]
#[test]
fn links_that_dangle_or_lead_up_stay_behind() {
    let scene = Scene::copy_of(LLAMA);
    for (link, to) in [("latest", "logs/deleted"), ("up", ".")] {
        std::os::unix::fs::symlink(to, scene.source.join(link)).unwrap();
    }
    assert_eq!(scene.quantize(Format::MXFP4).unwrap().skipped_files, ["latest", "up"]);
}

#[test]
fn credentials_stay_behind_and_commands_stay_whole() {
    let scene = Scene::copy_of(LLAMA);
    let token = format!("hf_{}", "x".repeat(34));
    let command = "docker run -v ~/.cache/huggingface:/root/.cache/huggingface vllm";
    scene.edit_config("use_auth_token", "SECRET".into());
    scene.write("README.md", format!("Log in with {token}.\n{command}\n"));
    scene.write("aws/config.json", r#"{"region": "SECRET"}"#);
    scene.write("license_key.txt", "SECRET");
    scene.quantize(Format::MXFP4).unwrap();
    let all =
        String::from_utf8_lossy(&contents(&scene.out).into_values().collect::<Vec<_>>().concat())
            .into_owned();
    assert!(!all.contains("SECRET") && !all.contains(&token) && all.contains(command));
}
