//! Which engines a summary names. `scripts/run sweep` checks the claims in the engines themselves.

use microscale::{Format, Layout, Plan, Recipe, Report, Target};
use serde_json::{Value, json};

use crate::support::*;

/// Two layers, of attention and two experts each.
fn mixture(config: Value) -> Scene {
    let mut tensors = Vec::new();
    for layer in 0..2 {
        tensors.push(dense(&format!("model.layers.{layer}.self_attn.o_proj.weight"), &[32, 32]));
        tensors.push(dense(&format!("model.layers.{layer}.mlp.gate.weight"), &[2, 32]));
        for module in ["0.gate", "0.up", "0.down", "1.gate", "1.up", "1.down"] {
            tensors.push(dense(
                &format!("model.layers.{layer}.mlp.experts.{module}_proj.weight"),
                &[32, 32],
            ));
        }
    }
    Scene::model(config, &tensors)
}

fn planned(scene: &Scene, layout: Layout, recipe: impl Into<Recipe>) -> Report {
    let source = scene.open().unwrap();
    Plan::quantize(&source, Target::new(&scene.out).layout(layout), recipe)
        .unwrap()
        .report()
        .clone()
}

#[test]
fn an_engine_is_named_only_where_it_is_right_and_else_gets_a_reason() {
    let scene = mixture(json!({"model_type": "qwen3_moe"}));
    let mxfp4 = || Recipe::new(Format::MXFP4);
    let cases: [(Recipe, &[&str], &str); 7] = [
        (mxfp4(), &["transformers", "vLLM"], "SGLang is left out: it skips the mxfp4 experts"),
        (mxfp4().keep("*.layers.0.*"), &["transformers", "vLLM"], "SGLang is left out"),
        (
            Format::NVFP4.into(),
            &["vLLM", "SGLang"],
            "transformers is left out: it would ignore the global scale",
        ),
        (Format::MXFP8_E4M3.into(), &["vLLM"], "transformers is left out: it fails on mxfp8"),
        (
            Format::MXFP6_E2M3.into(),
            &["transformers", "vLLM"],
            "SGLang is left out: it has no mxfp6-e2m3",
        ),
        (
            mxfp4().set("*.layers.1.*_proj", Format::MXFP6_E2M3),
            &["vLLM"],
            "all experts in one format",
        ),
        (mxfp4().set("*.gate", Format::MXFP4), &[], "mlp.gate.weight` quantized"),
    ];
    for (recipe, engines, reason) in cases {
        let report = planned(&scene, Layout::COMPRESSED_TENSORS, recipe);
        let warnings = report.warnings.join("\n");
        assert_eq!(report.loaded_by, engines, "{warnings}");
        assert!(warnings.contains(reason), "{warnings}");
    }
    let unknown =
        planned(&mixture(json!({"model_type": "unheard_of"})), Layout::MLX, Format::MXFP4);
    assert!(unknown.loaded_by.is_empty() && unknown.to_string().contains("no engine"));
}

#[test]
fn the_summary_tells_what_was_run_and_ends_with_a_line_that_keeps_text_as_text() {
    let scene = Scene::copy_of(LLAMA);
    let summary = scene.quantize(Format::NVFP4).unwrap().to_string();
    assert!(
        summary.contains("for transformers (tested), vLLM (checked against its code, not run), SGLang (checked against its code, not run)")
    );
    assert!(
        summary
            .lines()
            .last()
            .unwrap()
            .starts_with("Next       python -c 'from transformers import")
    );

    scene.edit_config("architectures", json!(["os; import this"]));
    let out = scene.path("a \"b\" $(c) 'd'");
    let words =
        shlex::split(&scene.quantize_to(&out, Format::MXFP4).unwrap().next_command).unwrap();
    let code = format!(
        "from transformers import AutoModel; model = AutoModel.from_pretrained({})",
        json!(out)
    );
    assert_eq!(words, ["python", "-c", &code]);
}

#[test]
fn a_load_option_is_in_the_summary_and_in_the_line() {
    let scene = Scene::model(json!({"model_type": "t5"}), &[dense(UP, &[2, 32])]);
    let report = planned(&scene, Layout::COMPRESSED_TENSORS, Format::MXFP4);
    let option = "quantization_config=CompressedTensorsConfig(dequantize=True)";
    assert_eq!(report.engines[0].load_option.as_deref(), Some(option));
    assert!(report.next_command.contains(option));
}

#[test]
fn transformers_is_told_to_compute_in_bf16_and_dequantize_remembers_the_type() {
    let scene = Scene::model(
        json!({"model_type": "llama", "torch_dtype": "float32"}),
        &[dense(UP, &[2, 32])],
    );
    scene.quantize(Format::MXFP4).unwrap();
    assert_eq!(config_of(&scene.out)["torch_dtype"], "bfloat16");
    Plan::dequantize(&scene.output(), scene.path("plain"), None).unwrap().run().unwrap();
    assert_eq!(config_of(&scene.path("plain")), config_of(&scene.source));
    assert_eq!(
        microscale::Checkpoint::open(scene.path("plain")).unwrap().tensors()[0].encoding(),
        "f32"
    );
}

#[test]
fn dense_experts_beside_packed_ones_are_fused_and_ignored() {
    let scene = mixture(json!({"model_type": "qwen3_moe"}));
    scene.quantize(Recipe::new(Format::MXFP4).keep("*.layers.0.mlp.*")).unwrap();
    assert_eq!(
        scene.output().info("model.layers.0.mlp.experts.gate_up_proj").unwrap().shape(),
        [2, 64, 32]
    );
    let ignored = config_of(&scene.out)["quantization_config"]["ignore"].to_string();
    assert!(
        ignored.contains(r"layers\\.0\\.(.*\\.)?experts") && !ignored.contains(r"layers\\.1\\."),
        "{ignored}"
    );
    Plan::dequantize(&scene.output(), scene.path("plain"), None).unwrap().run().unwrap();
    assert_eq!(
        names_of(&microscale::Checkpoint::open(scene.path("plain")).unwrap()),
        names_of(&scene.open().unwrap())
    );
}

#[test]
fn the_first_group_is_the_one_that_transformers_decodes_experts_by() {
    let scene = mixture(json!({"model_type": "qwen3_moe"}));
    for (out, recipe, format) in [
        (
            "mixed",
            Recipe::new(Format::MXFP4).set("*.experts.*", Format::NVFP4),
            "nvfp4-pack-quantized",
        ),
        ("dense", Recipe::new(Format::MXFP4).keep("*.experts.*"), "mxfp8-quantized"),
    ] {
        scene.quantize_to(scene.path(out), recipe).unwrap();
        let groups = config_of(&scene.path(out))["quantization_config"]["config_groups"].take();
        assert_eq!(groups["group_0"]["format"], format);
        assert!(groups["group_0"]["targets"].to_string().contains("experts"));
        assert!(!groups["group_1"]["targets"].to_string().contains("experts"));
    }
}

#[test]
fn mlx_lm_gets_the_keys_that_it_reads_and_is_refused_where_it_has_none() {
    let rope = json!({"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0});
    let scene = Scene::model(
        json!({"model_type": "qwen2", "rope_parameters": rope}),
        &[dense(UP, &[2, 32])],
    );
    let report =
        scene.quantize_to(Target::new(&scene.out).layout(Layout::MLX), Format::MXFP4).unwrap();
    let config = config_of(&scene.out);
    assert_eq!(
        (&config["rope_theta"], &config["rope_scaling"]["type"]),
        (&json!(500.0), &json!("yarn"))
    );
    assert_eq!(report.loaded_by, ["mlx-lm"]);

    let scene = mixture(json!({"model_type": "qwen3_moe", "rope_parameters": rope}));
    assert_fails(
        scene.quantize_to(Target::new(&scene.out).layout(Layout::MLX), Format::MXFP4),
        &["no rope scaling `yarn`"],
    );
}

#[test]
fn an_engine_that_would_miss_a_prefix_or_a_head_is_left_out() {
    let scene = Scene::copy_of(LLAMA);
    let mut tensors = raws_of(&scene.source);
    tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace("model.", ""));
    scene.write("model.safetensors", file_of(&tensors));
    assert_eq!(scene.quantize(Format::MXFP4).unwrap().loaded_by, ["transformers"]);
    scene.edit_config("tie_word_embeddings", json!(false));
    let report =
        scene.quantize_to(Target::new(scene.path("mlx")).layout(Layout::MLX), Format::MXFP4);
    let report = report.unwrap();
    assert!(report.loaded_by.is_empty() && report.warnings[0].contains("lm_head.weight"));
}
