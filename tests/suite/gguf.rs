//! GGUF: families, Q8_0, and the way back.

use std::fs;

use microscale::ndarray::{ArrayD, Axis};
use microscale::{Checkpoint, Format, Layout, Plan, Recipe, Target, compare};
use serde_json::{Value, json};

use crate::support::*;

/// A key as a header encodes it.
pub fn key(name: &str, ty: u32, value: &[u8]) -> Vec<u8> {
    [&text(name), &ty.to_le_bytes()[..], value].concat()
}

pub fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

pub fn count(name: &str, number: u32) -> Vec<u8> {
    key(name, 4, &number.to_le_bytes())
}

pub fn holds(file: &[u8], bytes: &[u8]) -> bool {
    file.windows(bytes.len()).any(|window| window == bytes)
}

/// Quantizes to `model.gguf`, and returns its bytes.
pub fn written(scene: &Scene, recipe: impl Into<Recipe>) -> Vec<u8> {
    scene.quantize_to(scene.path("model.gguf"), recipe).unwrap();
    fs::read(scene.path("model.gguf")).unwrap()
}

pub fn opened(scene: &Scene) -> Checkpoint {
    Checkpoint::open(scene.path("model.gguf")).unwrap()
}

#[cfg(feature = "model")]
pub fn tokenizer_of(folder: &std::path::Path) -> tokenizers::Tokenizer {
    tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).unwrap()
}

/// The fixture's Llama, with other and more tensors.
pub fn llama_with(tensors: &[Raw]) -> Scene {
    let scene = Scene::copy_of(LLAMA);
    let source = scene.open().unwrap();
    let entry =
        names_of(&source).into_iter().filter(|name| tensors.iter().all(|new| new.name != *name));
    let entry: Vec<_> = entry.map(|name| in_bf16(&name, &source.array(&name).unwrap())).collect();
    scene.write("model.safetensors", file_of(&[&entry, tensors].concat()));
    scene
}

/// A source with these keys and `data`, whose tensors of these types are rows of 256, 512 bytes apart.
fn gguf_of(keys: &[Vec<u8>], tensors: &[(&str, u32)], data: &[u8]) -> Scene {
    let counts = [tensors.len(), keys.len() + 1].map(|count| (count as u64).to_le_bytes()).concat();
    let alignment = count("general.alignment", 64);
    let mut file =
        [&b"GGUF"[..], &3_u32.to_le_bytes(), &counts, &keys.concat(), &alignment].concat();
    for (index, (name, ty)) in (0_u64..).zip(tensors) {
        let shape =
            [&2_u32.to_le_bytes()[..], &256_u64.to_le_bytes(), &1_u64.to_le_bytes()].concat();
        file.extend(
            [&text(name)[..], &shape, &ty.to_le_bytes(), &(512 * index).to_le_bytes()].concat(),
        );
    }
    file.resize(file.len().next_multiple_of(64), 0);
    let scene = Scene::empty();
    scene.write("source.gguf", [&file, data].concat());
    scene
}

#[test]
fn the_keys_are_those_that_llama_cpp_reads() {
    let file = written(&Scene::copy_of(LLAMA), Format::MXFP4);
    let counts = [
        ("general.file_type", 38),
        ("general.quantization_version", 2),
        ("llama.block_count", 2),
        ("llama.context_length", 512),
        ("llama.embedding_length", 64),
        ("llama.feed_forward_length", 64),
        ("llama.attention.head_count", 4),
        ("llama.attention.head_count_kv", 2),
        ("llama.attention.key_length", 16),
        ("llama.attention.value_length", 16),
        ("llama.rope.dimension_count", 16),
        ("tokenizer.ggml.eos_token_id", 0),
    ];
    let numbers =
        [("llama.rope.freq_base", 500_f32), ("llama.attention.layer_norm_rms_epsilon", 1e-6)];
    let texts = [
        ("general.architecture", "llama"),
        ("tokenizer.ggml.model", "gpt2"),
        ("tokenizer.ggml.pre", "gpt-2"),
    ];
    let list =
        |name, ty: u32| key(name, 9, &[&ty.to_le_bytes()[..], &288_u64.to_le_bytes()].concat());
    let expected = (counts.map(|(name, number)| count(name, number)).into_iter())
        .chain(numbers.map(|(name, number)| key(name, 6, &number.to_le_bytes())))
        .chain(texts.map(|(name, value)| key(name, 8, &text(value))))
        .chain([list("tokenizer.ggml.tokens", 8), list("tokenizer.ggml.token_type", 5)])
        .chain([key("tokenizer.ggml.add_bos_token", 7, &[0])]);
    for key in expected {
        assert!(holds(&file, &key), "{}", key.escape_ascii());
    }
}

#[cfg(feature = "model")]
#[test]
fn a_gguf_comes_back_with_its_names_rows_config_and_tokenizer() {
    for model in ["llama", "mistral", "qwen2", "qwen3"] {
        let scene = with_tokenizer(model);
        written(&scene, layers_in(Format::MXFP4));
        scene.quantize(Format::MXFP4).unwrap();
        let plain = scene.path("plain");
        Plan::dequantize_to_transformers(&opened(&scene), &plain, None).unwrap().run().unwrap();
        for candidate in [Checkpoint::open(&plain).unwrap(), opened(&scene)] {
            let comparison = compare(&scene.output(), &candidate).unwrap();
            assert!(
                comparison.only_in_reference.is_empty() && comparison.only_in_candidate.is_empty()
            );
            assert_eq!(comparison.error.max_error(), 0.0, "{model}");
        }
        let [before, after] = [&scene.source, &plain].map(|folder| config_of(folder));
        for name in [
            "hidden_size",
            "num_key_value_heads",
            "rms_norm_eps",
            "tie_word_embeddings",
            "vocab_size",
        ] {
            assert_eq!(before[name], after[name], "{model} {name}");
        }
        let ids = |folder| {
            tokenizer_of(folder).encode(" A café\r\n<|end|> rounds 123 zeros", true).unwrap()
        };
        assert_eq!(ids(&scene.source).get_ids(), ids(&plain).get_ids());
    }
}

#[test]
fn plain_dequantize_keeps_the_names_and_says_whose_they_are() {
    let scene = Scene::copy_of(LLAMA);
    written(&scene, Format::MXFP4);
    let report = Plan::dequantize(&opened(&scene), &scene.out, None).unwrap().run().unwrap();
    assert!(report.warnings[0].contains("GGUF's tensor names"));
    assert_eq!(names_of(&scene.output()), names_of(&opened(&scene)));
}

#[test]
fn a_gguf_of_any_architecture_keeps_its_keys_and_what_must_not_be_quantized() {
    let nested = [
        &9_u32.to_le_bytes()[..],
        &1_u64.to_le_bytes(),
        &1_u32.to_le_bytes(),
        &1_u64.to_le_bytes(),
        &[0xFF],
    ];
    let keys = [
        key("general.architecture", 8, &text("unheard_of")),
        key("unheard_of.wide", 12, &0.1_f64.to_le_bytes()),
        key("unheard_of.nested", 9, &nested.concat()),
    ];
    // f16, f16 and Q6_K.
    let tensors = [
        ("blk.0.ffn_up.weight", 1_u32),
        ("blk.0.time_mix_w1.weight", 1),
        ("token_embd.weight", 14),
    ];
    let embedding: Vec<u8> = (0..210).collect();
    let scene = gguf_of(&keys, &tensors, &[&[0x00, 0x3C].repeat(512), &embedding[..]].concat());

    let output = written(&scene, Format::NVFP4);
    assert!(holds(&output, &keys.concat()) && holds(&output, &count("general.file_type", 39)));
    assert!(
        holds(&output, &embedding) && !holds(&output, b"alignment") && !holds(&output, b".scale")
    );
    let encodings: Vec<_> =
        opened(&scene).tensors().iter().map(|tensor| tensor.encoding()).collect();
    assert_eq!(encodings, ["nvfp4", "f16", "q6_k"]);
    assert_fails(
        Plan::dequantize_to_transformers(&opened(&scene), &scene.out, None),
        &["unheard_of"],
    );
}

#[test]
fn q8_0_holds_mxint8_exactly_or_says_why_not() {
    let mut weights = random(&[64, 64], 1);
    weights.index_axis_mut(Axis(0), 0).fill(0.0);
    let scene = llama_with(&[in_bf16(UP, &weights)]);
    scene.quantize(Format::MXINT8).unwrap();
    assert!(holds(&written(&scene, layers_in(Format::MXINT8)), &count("general.file_type", 7)));
    assert_eq!(opened(&scene).info("blk.0.ffn_up.weight").unwrap().encoding(), "q8_0");
    assert_eq!(compare(&scene.output(), &opened(&scene)).unwrap().error.max_error(), 0.0);

    // Quantizing rounds a faint block to the smallest step, and converting will not.
    let step = 2_f32.powi(-24);
    let faint = llama_with(&[in_bf16(UP, &ArrayD::from_elem(vec![64, 64], 2.75 * step))]);
    written(&faint, Format::MXINT8);
    assert_eq!(opened(&faint).array("blk.0.ffn_up.weight").unwrap()[[5, 5]], 3.0 * step);
    faint.quantize(Format::MXINT8).unwrap();
    assert_fails(
        Plan::relayout(&faint.output(), faint.path("b.gguf")).unwrap().run(),
        &[UP, "Q8_0"],
    );
    let loud = llama_with(&[in_bf16(UP, &ArrayD::from_elem(vec![64, 64], 1e7))]);
    assert_fails(loud.quantize_to(loud.path("b.gguf"), Format::MXINT8), &[UP, "2^17"]);
}

#[test]
fn an_mlp_with_a_bias_gets_no_factor_and_a_stale_buffer_is_dropped() {
    let stale = "model.layers.0.self_attn.rotary_emb.inv_freq";
    let scene = llama_with(&[dense("model.layers.0.mlp.up_proj.bias", &[64]), dense(stale, &[8])]);
    scene.edit_config("mlp_bias", json!(true));
    let report = scene.quantize_to(scene.path("model.gguf"), Format::NVFP4).unwrap();
    assert!(
        report.warnings[0].contains("in 1 of the tensors") && report.warnings[1].contains(stale)
    );
    let factor = |name| opened(&scene).tensor(name).unwrap().factors()[0].apply(1.0);
    assert!(factor("blk.0.ffn_up.weight") == 1.0 && factor("blk.1.ffn_up.weight") < 0.01);

    scene.quantize_to(Target::new(&scene.out).layout(Layout::NATIVE), Format::NVFP4).unwrap();
    assert_fails(Plan::relayout(&scene.output(), scene.path("b.gguf")), &[UP, "factor"]);
}

#[test]
fn a_layer_for_multi_token_prediction_gets_no_factor() {
    let keys = [
        key("general.architecture", 8, &text("qwen35")),
        count("qwen35.block_count", 2),
        count("qwen35.nextn_predict_layers", 1),
    ];
    let tensors = ["blk.0.ffn_up.weight", "blk.1.ffn_up.weight", "blk.1.nextn.eh_proj.weight"];
    let scene = gguf_of(&keys, &tensors.map(|name| (name, 1)), &[0x00, 0x3C].repeat(768));
    let output = written(&scene, Format::NVFP4);
    let has_factor = |name: &str| holds(&output, name.replace(".weight", ".scale").as_bytes());
    assert_eq!(tensors.map(has_factor), [true, false, false]);
}

#[test]
fn a_setting_is_written_or_refused_by_name() {
    let with = |name, value| {
        let scene = with_tokenizer("mistral");
        scene.edit_config(name, value);
        scene
    };
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128});
    let file = written(&with("rope_scaling", yarn), Format::MXFP4);
    assert!(holds(&file, &key("llama.rope.scaling.type", 8, &text("yarn"))));
    assert!(holds(&file, &count("llama.rope.scaling.original_context_length", 128)));
    let file = written(&with("sliding_window", json!(300)), Format::MXFP4);
    assert!(holds(&file, &count("llama.context_length", 256)));

    let refused = [
        ("sliding_window", json!(8), "sliding_window"),
        ("rope_scaling", json!({"rope_type": "yarn", "factor": 4.0, "beta_fast": 8}), "beta_fast"),
        ("rope_scaling", json!({"rope_type": "dynamic", "factor": 4.0}), "dynamic"),
        ("head_dim", json!(1 << 30), "the limit is 65536"),
        ("model_type", json!("falcon"), "convert_hf_to_gguf.py"),
        ("model_type", json!("qwen2"), "head_dim"),
    ];
    for (name, value, word) in refused {
        let scene = with(name, value);
        assert_fails(scene.quantize_to(scene.path("x.gguf"), Format::MXFP4), &[word]);
    }
}

#[test]
fn dense_matrices_keep_their_type_and_tell_it_on_the_way_back() {
    let embedding = raw("model.embed_tokens.weight", "F16", &[288, 64], vec![0; 288 * 128]);
    let scene = llama_with(&[embedding]);
    written(&scene, layers_in(Format::MXFP4).keep("*.o_proj"));
    let encoding = |name| opened(&scene).info(name).unwrap().encoding();
    assert_eq!(["token_embd.weight", "blk.0.attn_output.weight"].map(encoding), ["f16", "bf16"]);
    Plan::dequantize_to_transformers(&opened(&scene), &scene.out, None).unwrap().run().unwrap();
    assert_eq!(config_of(&scene.out)["dtype"], "float16");

    Plan::dequantize(&opened(&scene), scene.path("plain.gguf"), None).unwrap().run().unwrap();
    let plain = Checkpoint::open(scene.path("plain.gguf")).unwrap();
    assert!(plain.tensors().iter().all(|tensor| tensor.format().is_none()));
    assert_eq!(compare(&opened(&scene), &plain).unwrap().error.max_error(), 0.0);
}

#[test]
fn nvfp4s_nan_scale_reads_as_zero_as_it_does_in_llama_cpp() {
    let scene = llama_with(&[in_f32(UP, &[64, 64], &[1.0; 4096])]);
    let mut file = written(&scene, Format::NVFP4);
    let unit = [&[0x7E; 4][..], &[0x77; 32]].concat();
    let start = file.windows(unit.len()).position(|window| window == unit).unwrap();
    file[start] = 0x7F;
    fs::write(scene.path("model.gguf"), file).unwrap();
    let values = opened(&scene).array("blk.0.ffn_up.weight").unwrap();
    assert!(values[[0, 15]] == 0.0 && values[[0, 16]] > 0.99);
}

#[test]
fn a_head_too_long_to_make_tables_for_is_refused() {
    let scene = Scene::copy_of(LLAMA);
    let mut file = written(&scene, Format::MXFP4);
    let [entry, huge] = [16, 1 << 30].map(|len| count("llama.attention.key_length", len));
    let start = file.windows(entry.len()).position(|window| window == entry).unwrap();
    file[start..][..entry.len()].copy_from_slice(&huge);
    fs::write(scene.path("model.gguf"), file).unwrap();
    assert_fails(
        Plan::dequantize_to_transformers(&opened(&scene), &scene.out, None),
        &["model.gguf", "the limit is 65536"],
    );
}

#[test]
fn a_damaged_file_is_blamed_and_not_the_layout() {
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        let scene = Scene::copy_of(LLAMA);
        scene.write(name, "{");
        assert_fails(
            scene.quantize_to(scene.path("model.gguf"), Format::MXFP4),
            &[&format!("{name}: is not the expected JSON"), "(needed for layout gguf)"],
        );
    }
}

#[test]
fn fp4_weights_opt_out_of_4_bit_inputs() {
    let scene = Scene::copy_of(LLAMA);
    let file = written(&scene, Recipe::new(Format::MXINT8).set("*.0.mlp.down_proj", Format::MXFP4));
    let one = |ty: u32, item: &[u8]| [&ty.to_le_bytes()[..], &1_u64.to_le_bytes(), item].concat();
    assert!(holds(
        &file,
        &key("general.tensor_extra.name", 9, &one(8, &text("blk.0.ffn_down.weight")))
    ));
    assert!(holds(&file, &key("general.tensor_extra.prec_a4", 9, &one(7, &[0]))));

    Plan::quantize(&opened(&scene), scene.path("wide.gguf"), Format::MXINT8)
        .unwrap()
        .run()
        .unwrap();
    assert!(!holds(&fs::read(scene.path("wide.gguf")).unwrap(), b"tensor_extra"));
}

#[test]
fn the_defaults_of_sampling_go_there_and_back() {
    let scene = Scene::copy_of(LLAMA);
    scene.write(
        "generation_config.json",
        r#"{"temperature": 1, "top_k": 20, "repetition_penalty": 1.1}"#,
    );
    let file = written(&scene, Format::MXFP4);
    assert!(holds(&file, &key("general.sampling.temp", 6, &1_f32.to_le_bytes())));
    assert!(holds(&file, &key("general.sampling.top_k", 5, &20_i32.to_le_bytes())));
    Plan::dequantize_to_transformers(&opened(&scene), &scene.out, None).unwrap().run().unwrap();
    let back: Value =
        serde_json::from_slice(&contents(&scene.out)["generation_config.json"]).unwrap();
    assert!(
        back["top_k"] == 20
            && back["repetition_penalty"] == 1.1
            && back["eos_token_id"] == config_of(&scene.out)["eos_token_id"]
    );
}

#[test]
fn an_embedder_needs_no_head_and_keeps_its_pooling_or_is_refused() {
    let embedder = |last: &str, pooling: Value| {
        let scene = Scene::copy_of(LLAMA);
        let module =
            |class| json!({"path": class, "type": format!("sentence_transformers.models.{class}")});
        scene
            .write("modules.json", json!(["Transformer", "Pooling", last].map(module)).to_string());
        scene.write("Pooling/config.json", pooling.to_string());
        scene.edit_config("tie_word_embeddings", json!(false));
        scene
    };
    for (pooling, code) in [
        (json!({"pooling_mode": "lasttoken"}), 3),
        (json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}), 2),
        (json!({"pooling_mode_mean_tokens": true}), 1),
    ] {
        assert!(holds(
            &written(&embedder("Normalize", pooling), Format::MXFP4),
            &count("llama.pooling_type", code)
        ));
    }
    for (last, pooling, word) in [
        ("Dense", json!({}), "Dense"),
        ("Normalize", json!({"pooling_mode": ["mean", "max"]}), "mean and max"),
        ("Normalize", json!({"include_prompt": false}), "include_prompt"),
    ] {
        let scene = embedder(last, pooling);
        assert_fails(scene.quantize_to(scene.path("model.gguf"), Format::MXFP4), &[word]);
    }
}

#[test]
fn a_quantized_embedding_is_decoded_exactly_for_a_layout_that_lacks_its_format() {
    let scene = with_tokenizer("qwen3");
    written(&scene, Format::MXFP4);
    scene.quantize_to(Target::new(scene.path("mlx")).layout(Layout::MLX), Format::MXFP4).unwrap();
    let mlx = Checkpoint::open(scene.path("mlx")).unwrap();
    for (source, name, layout) in
        [(opened(&scene), "a", Layout::MLX), (mlx, "b.gguf", Layout::GGUF)]
    {
        Plan::relayout(&source, Target::new(scene.path(name)).layout(layout))
            .unwrap()
            .run()
            .unwrap();
        let converted = Checkpoint::open(scene.path(name)).unwrap();
        assert_eq!(compare(&source, &converted).unwrap().error.max_error(), 0.0);
    }
}
