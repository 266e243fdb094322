//! A checkpoint's `tokenizer.json`. Every token's bytes are worked out once, at load, so that
//! decoding a token is a table look-up however long the reply has grown.

use std::borrow::Cow;
use std::fmt::Write;

use tokenizers::decoders::Decoder;
use tokenizers::pipeline::Model;
use tokenizers::{DecodeOptions, EncodeOptions};

/// Encodes text, and knows what each id stands for.
pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    /// By id. An id in a gap, or past the end, stands for nothing.
    pieces: Vec<Piece>,
}

#[derive(Clone, Default)]
struct Piece {
    bytes: Box<[u8]>,
    special: bool,
}

impl Tokenizer {
    /// Reads the text of a `tokenizer.json`.
    pub fn parse(json: &str) -> tokenizers::Result<Self> {
        let encoder = tokenizers::from_str(json)?;
        let mut pieces = Vec::new();
        let mut set = |id: u32, bytes: Vec<u8>, special| {
            pieces.resize(pieces.len().max(id as usize + 1), Piece::default());
            pieces[id as usize] = Piece { bytes: bytes.into(), special };
        };
        let byte_level = matches!(encoder.get_model(), Model::BPE(bpe) if bpe.is_byte_level());
        let fallback = encoder.get_decoder().is_some_and(has_byte_fallback);
        for (token, id) in encoder.get_vocab(false) {
            let bytes = match fallback_byte(&token) {
                _ if byte_level => token.chars().map(alphabet_byte).collect(),
                Some(byte) if fallback => vec![byte],
                _ => mid_text(&encoder, id)?,
            };
            set(id, bytes, false);
        }
        for (id, added) in encoder.get_added_vocabulary().get_added_tokens_decoder() {
            set(id, added.content.into_bytes(), added.special);
        }
        Ok(Self { encoder, pieces })
    }

    /// Encodes all of `text` on this thread. Any truncation or padding that the file saved is off.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> tokenizers::Result<Vec<u32>> {
        let options = EncodeOptions::default()
            .with_add_special_tokens(add_special_tokens)
            .without_truncation()
            .without_padding();
        let mut tokens = Vec::new();
        self.encoder.encode_into(text, &options, &mut tokens)?;
        Ok(tokens.into_iter().map(u32::from).collect())
    }

    /// The id of a token as the file spells it.
    pub fn id(&self, token: &str) -> Option<u32> {
        self.encoder.token_to_id(token)
    }

    /// The id of a token that replies do not show.
    pub fn special(&self, token: &str) -> Option<u32> {
        self.id(token).filter(|&id| self.piece(id).1)
    }

    /// A token as the file spells it.
    pub fn spelling(&self, id: u32) -> String {
        self.encoder.id_to_token(id).unwrap_or_default()
    }

    /// The text of a whole prompt, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> tokenizers::Result<String> {
        self.encoder.decode(ids, &DecodeOptions::keep_specials())
    }

    /// What `id` stands for, which may be part of a character.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.piece(id).0
    }

    /// The same, and whether it is a special token.
    pub fn piece(&self, id: u32) -> (&[u8], bool) {
        self.pieces.get(id as usize).map_or((&[], false), |piece| (&piece.bytes, piece.special))
    }

    /// A name for `id` that JSON can carry: its text if it has any, else its bytes or its number.
    pub fn label(&self, id: u32) -> Cow<'_, str> {
        let bytes = self.bytes(id);
        match str::from_utf8(bytes) {
            Ok("") => format!("token_id:{id}").into(),
            Ok(text) => text.into(),
            Err(_) => {
                let mut label = String::from("bytes:");
                for byte in bytes {
                    write!(label, "\\x{byte:02x}").expect("a string takes any text");
                }
                label.into()
            }
        }
    }
}

/// The byte that a character of the byte-level alphabet stands for. Printable Latin-1 stands for
/// itself, and the 68 other bytes follow in order from U+0100.
fn alphabet_byte(letter: char) -> u8 {
    match u32::from(letter) {
        own @ ..0x100 => own as u8,
        control @ 0x100..=0x120 => (control - 0x100) as u8,
        high @ 0x121..=0x142 => (high - 0x121 + 0x7f) as u8,
        _ => 0xad,
    }
}

fn has_byte_fallback(decoder: &Decoder) -> bool {
    match decoder {
        Decoder::Sequence(parts) => parts.iter().any(has_byte_fallback),
        other => matches!(other, Decoder::ByteFallback(_)),
    }
}

/// The byte in a token such as `<0x0A>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// What `id` adds after another token. Decoding it alone would lose a space that starts a word.
fn mid_text(encoder: &tokenizers::Tokenizer, id: u32) -> tokenizers::Result<Vec<u8>> {
    let options = DecodeOptions::keep_specials();
    let (once, twice) = (encoder.decode(&[id], &options)?, encoder.decode(&[id, id], &options)?);
    Ok(twice.strip_prefix(&once).unwrap_or(&once).into())
}
