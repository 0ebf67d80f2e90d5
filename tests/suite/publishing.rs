//! What the Hub and llama.cpp show of an output, and the default that users publish.

use std::fs;

use microscale::{Format, Layout, Recipe, Target};

use crate::ggml_types::{encoding_of, wide_llama};
use crate::gguf::{holds, key, text};
use crate::support::*;

#[test]
fn a_gguf_has_a_name_a_size_and_a_recipe_in_words() {
    let scene = wide_llama();
    let has = |name: &str, [key_name, value]: [&str; 2]| {
        holds(&fs::read(scene.path(name)).unwrap(), &key(key_name, 8, &text(value)))
    };
    let recipe = Recipe::new(Format::MXFP4);
    scene.quantize_to(scene.path("a.gguf"), recipe.clone()).unwrap();
    assert!(
        has("a.gguf", ["general.name", "llama 993K"])
            && has("a.gguf", ["general.size_label", "993K"])
    );
    assert!(has("a.gguf", ["general.quantization_recipe", "93% mxfp4, 7% q6_k, scale rule even"]));

    let target = |id| Target::new(scene.path("b.gguf")).base_model(id);
    assert_fails(scene.quantize_to(target("/home/me/model"), recipe.clone()), &["org/name"]);
    let phi = Target::new(scene.path("c.gguf")).base_model("org/Delphi3-Phi-3");
    scene.quantize_to(phi, recipe.clone()).unwrap();
    assert!(
        has("c.gguf", ["general.name", "Delphi 3-Phi 3"]),
        "llama.cpp would tokenize as for Phi-3"
    );
    scene.quantize_to(target("org/Tiny-Chat"), recipe).unwrap();
    assert!(has("b.gguf", ["general.name", "Tiny-Chat"]));
    assert!(has(
        "b.gguf",
        ["general.base_model.0.repo_url", "https://huggingface.co/org/Tiny-Chat"]
    ));
}

#[test]
fn a_card_has_the_tags_of_its_layout() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("README.md", "---\nlibrary_name: transformers\ntags: [onnx, chat, gguf]\n---\n");
    for (layout, library) in [(Layout::MLX, "mlx"), (Layout::COMPRESSED_TENSORS, "transformers")] {
        let out = scene.path(library);
        scene
            .quantize_to(Target::new(&out).layout(layout).base_model("org/name"), Format::MXFP4)
            .unwrap();
        let card = fs::read_to_string(out.join("README.md")).unwrap();
        let front: Vec<_> = card.split("---").nth(1).unwrap().split_whitespace().collect();
        let expected = format!(
            "library_name: {library} tags: - chat - {layout} base_model: org/name base_model_relation: quantized"
        );
        assert_eq!(front.join(" "), expected);
    }
}

#[test]
fn the_default_is_mxfp4_with_wider_tensors_at_the_size_of_the_engines_own_4_bit_file() {
    let scene = wide_llama();
    let gguf = scene.quantize_to(scene.path("a.gguf"), Recipe::default()).unwrap();
    // Q4_K_M has 4.5 bits, but 6.5625 in the embedding and in the last layer's v and down.
    let (all, wide) = (14.0 * 65536.0 + 288.0 * 256.0, 2.0 * 65536.0 + 288.0 * 256.0);
    let usual = 4.5 * (all - wide) + 6.5625 * wide + 32.0 * 5.0 * 256.0;
    let bits = 8.0 * gguf.tensors.iter().map(|tensor| tensor.bytes as f64).sum::<f64>();
    assert!((0.97 * usual..usual).contains(&bits), "{gguf}");
    assert!(gguf.tensors.iter().any(|tensor| tensor.format == Some(Format::MXFP4)), "{gguf}");
    assert!(
        ["embed_tokens", "v_proj"].iter().all(|name| encoding_of(&gguf, name).starts_with('q')),
        "{gguf}"
    );
    #[cfg(feature = "model")]
    assert!(gguf.to_string().contains("--self-calibrate loses far less, and takes about"));

    let mlx = scene
        .quantize_to(Target::new(scene.path("mlx")).layout(Layout::MLX), Recipe::default())
        .unwrap();
    assert!((4.4..4.52).contains(&mlx.bits_per_weight) && mlx.quantized_share > 0.99, "{mlx}");

    scene.quantize(Recipe::default()).unwrap();
    scene.quantize_to(scene.path("named"), Format::NVFP4).unwrap();
    assert!(contents(&scene.out) == contents(&scene.path("named")));
}
