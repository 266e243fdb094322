//! Bytes to text as they arrive. However the bytes are split, the text is what decoding them all at
//! once gives, with U+FFFD for each invalid sequence.

/// Holds the start of a character, at most three bytes, until the rest comes.
#[derive(Default)]
pub struct Utf8 {
    partial: Vec<u8>,
}

impl Utf8 {
    /// Appends to `text` every character that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8], text: &mut String) {
        self.partial.extend_from_slice(bytes);
        let mut unread = self.partial.len();
        for chunk in self.partial.utf8_chunks() {
            text.push_str(chunk.valid());
            unread -= chunk.valid().len();
            let invalid = chunk.invalid();
            let cut_short = str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
            if invalid.len() == unread && (invalid.is_empty() || cut_short) {
                break;
            }
            text.push(char::REPLACEMENT_CHARACTER);
            unread -= invalid.len();
        }
        self.partial.drain(..self.partial.len() - unread);
    }

    /// Ends the text, so that a character left incomplete is invalid.
    pub fn finish(&mut self, text: &mut String) {
        if !self.partial.is_empty() {
            text.push(char::REPLACEMENT_CHARACTER);
            self.partial.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_appears_with_its_last_byte() {
        let (mut utf8, mut text) = (Utf8::default(), String::new());
        let seen = "a🦀".bytes().map(|byte| {
            utf8.push(&[byte], &mut text);
            text.clone()
        });
        assert_eq!(seen.collect::<Vec<_>>(), ["a", "a", "a", "a", "a🦀"]);
    }

    #[test]
    fn any_split_of_any_bytes_equals_decoding_them_at_once() {
        let alphabet =
            [b'a', 0x80, 0x9f, 0xa0, 0xbf, 0xc0, 0xc3, 0xe0, 0xe2, 0xed, 0xf0, 0xf4, 0xff];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (mut utf8, mut text, mut all) = (Utf8::default(), String::new(), Vec::new());
            for _ in 0..rng.usize(..8) {
                let piece: Vec<u8> =
                    (0..rng.usize(..4)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
                utf8.push(&piece, &mut text);
                all.extend(piece);
                assert!(utf8.partial.len() <= 3);
            }
            utf8.finish(&mut text);
            assert_eq!(text, String::from_utf8_lossy(&all), "{all:x?}");
        }
    }
}
