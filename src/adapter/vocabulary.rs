//! Merges an adapter's changes to the embedding and the output head: added tokens, and untying.

use super::config::{common_name, is_tied};
use super::merger::Merger;
use super::pieces::Pieces;
use crate::checkpoint::TensorInfo;
use crate::error::{Result, ensure};
use crate::family::{Family, Role};

/// The embedding and the output head, as indices of tensors.
pub(super) struct TokenTensors {
    embedding: usize,
    head: Option<usize>,
    is_tied: bool,
    /// The base's number of tokens.
    tokens: usize,
}

impl Merger<'_> {
    /// Unties the head if it was trained apart from the embedding, or else retargets its adapter
    /// tensors to the embedding. Returns `None` if the adapter touches neither.
    pub(super) fn prepare_vocabulary(&mut self, pieces: &mut Pieces) -> Option<TokenTensors> {
        let embedding = self.base.token_embedding(&self.roles)?;
        let table = self.tensors[embedding].clone();
        let head_name = format!("{}.weight", Family::of(&self.config).head);
        let config = self.config.clone();
        let is_head = |name: &str| common_name(&config, name) == common_name(&config, &head_name);
        let is_embedding = |name: &str| self.find(name) == Some(embedding);
        let on_head = pieces.touch(is_head);
        let on_embedding = pieces.touch(is_embedding);
        if !on_head && !on_embedding {
            return None;
        }

        let head = self.find(&head_name).filter(|_| !self.lora.has_task_head());
        let is_tied = !self.lora.has_task_head() && is_tied(&config, head.is_some());
        let vocabulary = TokenTensors { embedding, head, is_tied, tokens: table.shape[0] };
        if !is_tied {
            return Some(vocabulary);
        }
        if self.lora.keeps_tie() && on_embedding {
            pieces.retain(|name| !is_head(name));
            return Some(vocabulary);
        }
        let is_either = |name: &str| is_head(name) || is_embedding(name);
        let has_update = pieces.updates.iter().any(|update| is_either(&update.weight));
        let has_copy = self.lora.has_copy_of(&head_name) || self.lora.has_copy_of(&table.name);
        if self.lora.keeps_tie() || !has_update && !has_copy {
            pieces.redirect(is_head, &table.name);
            return Some(vocabulary);
        }
        if !has_copy {
            // Under their updates, the two were one tensor in training.
            let shared = pieces.whole.extract_if(.., |name, _| is_either(name)).last();
            for name in [table.name(), &head_name] {
                pieces.whole.extend(shared.clone().map(|(_, stored)| (name.to_owned(), stored)));
            }
        }
        self.config.untie_head();
        let copy = TensorInfo { name: head_name.as_str().into(), ..table };
        let head = head.unwrap_or_else(|| self.add(copy, Role::Head));
        Some(TokenTensors { head: Some(head), is_tied: false, ..vocabulary })
    }

    /// Updates `vocab_size` and a tied head once all is merged, and checks that the head fits.
    pub(super) fn settle_vocabulary(&mut self, vocabulary: &TokenTensors) -> Result<()> {
        let embedding = self.tensors[vocabulary.embedding].clone();
        let tokens = embedding.shape[0];
        if tokens != vocabulary.tokens {
            self.config.set_in_text("vocab_size", tokens.into());
        }
        let Some(head) = vocabulary.head.map(|head| &mut self.tensors[head]) else {
            return Ok(());
        };
        if vocabulary.is_tied {
            *head = TensorInfo { name: head.name.clone(), ..embedding };
        }
        let predicted = head.shape[0];
        ensure!(
            predicted == tokens || tokens == vocabulary.tokens,
            Shape,
            "resizes the embedding to {tokens} tokens, but leaves the output head with {predicted}"
        );
        Ok(())
    }
}
