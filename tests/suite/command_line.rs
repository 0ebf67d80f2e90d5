//! The binary: exit statuses, JSON, and text that stays text.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

fn command(line: &str) -> Command {
    let mut command = microscale();
    command.args(line.split_whitespace());
    command
}

fn json_of(command: &mut Command) -> Value {
    let (status, text) = run(command.arg("--json"));
    assert_eq!(status, 0, "{text}");
    serde_json::from_str(&text).unwrap()
}

#[test]
fn a_model_goes_through_every_command() {
    let scene = Scene::copy_of(LLAMA);
    let source = &scene.source;
    let out = &scene.out;
    let mlx = &scene.path("mlx");
    let plain = &scene.path("plain");
    let planned =
        json_of(command("quantize --dry-run --set *=MXFP8 --keep *.mlp.*").args([source, out]));
    assert!(scene.neighbours().is_empty() && planned["error"].is_null());
    let report = json_of(
        command("quantize --threads 1 --set *=MXFP8 --set *.mlp.*=keep").args([source, out]),
    );
    assert_eq!(planned["output_bytes"], out.join("model.safetensors").metadata().unwrap().len());
    assert_eq!(
        json_of(command("compare").args([source, out]))["error"]["rmse"],
        report["error"]["rmse"]
    );

    assert_eq!(run(command("convert --quiet --layout mlx").args([out, mlx])), (0, String::new()));
    let inspected = json_of(command("inspect").arg(mlx));
    let formats: Vec<_> =
        inspected["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["format"]).collect();
    assert_eq!(
        (&inspected["layout"], formats.iter().filter(|format| **format == "mxfp8-e4m3").count()),
        (&json!("mlx"), 8)
    );

    json_of(command("dequantize").args([mlx, plain]));
    assert_eq!(config_of(plain), config_of(source));
    let eval = |limit| {
        run(command("eval --text fixtures/text.txt --windows 1 --max-kl")
            .arg(limit)
            .args([source, plain]))
        .0
    };
    assert_eq!((eval("0.1"), eval("0")), (0, 1));
}

#[test]
fn a_wrong_call_is_status_2_and_a_failure_status_1() {
    for line in [
        "",
        "quantize a b --format mxfp5",
        "quantize a b --set x",
        "convert a b",
        "eval a",
        "eval a b --formats mxfp4",
        "quantize a b --target-size big",
        "formats e9m9",
        "inspect a --threads 0",
    ] {
        assert_eq!(run(&mut command(line)).0, 2, "{line}");
    }
    assert_eq!(
        run(&mut command("inspect ./nowhere")),
        (1, "error: ./nowhere: no such file or folder\n".into())
    );
}

#[test]
fn formats_shows_limits_identifiers_and_codes() {
    assert_eq!(json_of(&mut command("formats"))["formats"].as_array().unwrap().len(), 8);
    let e2m3 = json_of(&mut command("formats E2M3"));
    assert_eq!(
        (&e2m3["max"], &e2m3["codes"][63]),
        (&json!(7.5), &json!({"code": 63, "value": -7.5}))
    );
    assert!(run(&mut command("formats e4m3")).1.contains("Float8E4M3EXT"));
}

#[test]
fn hostile_names_stay_text() {
    let name = "layers.0.<script>\u{1b}[2J\n.weight";
    let scene = Scene::model(llama_config(), &[dense(name, &[2, 32])]);
    let paths = [&scene.source, &scene.out];
    let page = scene.path("page.html");
    let printed = [
        run(command("quantize").args(paths)),
        run(command("inspect").arg(&scene.out)),
        run(command("compare --html").arg(&page).args(paths)),
    ];
    assert!(printed.iter().all(|(status, text)| *status == 0
        && !text.contains('\u{1b}')
        && text.contains("<script>")));
    assert_eq!(json_of(command("inspect").arg(&scene.out))["tensors"][0]["name"], name);
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script>"));
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command("formats e5m2").stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[cfg(unix)]
#[test]
fn more_shards_than_open_files_are_read_and_written() {
    let tensors: Vec<_> = (0..300).map(|n| dense(&format!("{n}.weight"), &[2, 32])).collect();
    let scene = Scene::sharded(llama_config(), &tensors);
    let mut limited = in_shell("ulimit -n 100", "quantize --max-shard-size 1");
    assert_eq!(run(limited.args([&scene.source, &scene.out])).0, 0);
    assert_eq!(contents(&scene.out).len(), 303);
    let mut limited = in_shell("ulimit -n 100", "compare");
    let comparison = json_of(limited.args([&scene.source, &scene.out]));
    assert!(comparison["error"]["snr_db"].as_f64().unwrap() > 15.0);
}

#[test]
fn layers_and_experts_are_folded_unless_all_are_asked_for() {
    let name = |layer, expert| format!("model.layers.{layer}.mlp.experts.{expert}.up_proj.weight");
    let mut tensors: Vec<_> = (0..12).map(|n| dense(&name(n / 4, n % 4), &[2, 32])).collect();
    // These values all round from 5 to 4.
    tensors[6] = in_f32(&name(1, 2), &[2, 32], &[5.0; 64]);
    tensors.push(dense("model.norm.weight", &[32]));
    let scene = Scene::model(llama_config(), &tensors);
    let paths = [&scene.source, &scene.out];
    json_of(command("quantize --layout native --set *.layers.2.*=mxint8").args(paths));
    let rows = |command: &mut Command| -> Vec<String> {
        let (_, text) = run(command);
        let rows = text.lines().filter(|line| line.starts_with("model."));
        rows.map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    };

    let kind = "model.layers.*.mlp.experts.*.up_proj";
    assert_eq!(
        rows(command("inspect").arg(&scene.out)),
        [
            &format!("{kind} 12 [2, 32] 8 x mxfp4, 4 x mxint8 536 B 5.58"),
            "model.norm.weight 1 [32] bf16 64 B 16.00"
        ]
    );
    let compared = rows(command("compare").args(paths));
    assert!(compared[0].starts_with(&format!("{kind} 12 8 x mxfp4, 4 x mxint8 536 B")));
    assert!(compared.len() == 1 && compared[0].contains(" 13.98 1, 2 "), "{compared:?}");
    assert_eq!(rows(command("inspect --all").arg(&scene.out)).len(), 13);
    assert_eq!(rows(command("compare --all --filter *.3.up_proj").args(paths)).len(), 3);

    let filtered = json_of(command("compare --filter *.1.*.2.*").args(paths));
    assert_eq!(filtered["error"], filtered["tensors"][0]["error"]);
    assert_eq!(json_of(command("inspect --filter *.norm").arg(&scene.out))["bytes"], 64);
    assert_eq!(run(command("inspect --filter norm").arg(&scene.out)).0, 1);
}

#[test]
fn a_mix_is_chosen_saved_repeated_and_checked() {
    let scene = Scene::copy_of(LLAMA);
    let paths = [&scene.source, &scene.out];
    let recipe = scene.path("recipe.json");
    let choose = |flags: &str| {
        let mut line = command(&format!("quantize --dry-run --target-size 90kB {flags}"));
        line.args(paths).arg("--save-recipe").arg(&recipe);
        line
    };
    let planned = json_of(&mut choose(""));
    assert_eq!(scene.neighbours(), ["recipe.json"]);
    assert_eq!((run(&mut choose("")).0, run(&mut choose("--force")).0), (1, 0));
    let report = json_of(command("quantize --recipe").arg(&recipe).args(paths));
    assert_eq!(report["total_bytes"], planned["total_bytes"]);
    fs::write(&recipe, "{}").unwrap();
    assert_eq!(run(&mut choose("--force")).0, 1);

    assert_eq!(json_of(command("check").arg(&scene.out))["damage"], json!([]));
    scene.edit_config("vocab_size", json!(7));
    let (status, text) = run(command("check").arg(&scene.source));
    assert!(status == 1 && text.contains("model.embed_tokens.weight"), "{text}");
}

#[test]
fn formats_are_scored_on_text_that_the_model_samples() {
    let scores = json_of(command("eval --formats mxfp4,mxfp8 --windows 1").arg(LLAMA));
    let [narrow, wide] = [0, 1].map(|index| &scores["formats"][index]);
    assert_eq!((&wide["format"], &wide["predictions"]), (&json!("mxfp8-e4m3"), &json!(511)));
    assert!(narrow["kl"].as_f64() > wide["kl"].as_f64());
}

#[test]
fn an_error_names_the_flag_that_would_help() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(microscale::Format::MXFP4).unwrap();
    let (status, text) = run(command("quantize").args([&scene.source, &scene.out]));
    assert!(status == 1 && text.ends_with("already exists; `--force` replaces it\n"), "{text}");
}
