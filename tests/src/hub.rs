//! A Hugging Face hub on the loopback interface, which can be told to misbehave.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

/// The one commit of its one repository.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What the hub holds, how it behaves, and what it has been asked.
#[derive(Default)]
pub struct Repository {
    /// Its files, served under any repository's name.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Hangs up after this many bytes of a body.
    pub cut_after: Option<usize>,
    /// Sends whole files, whatever range was asked for.
    pub ignores_ranges: bool,
    /// Answers 401 to a request without this token.
    pub token: Option<String>,
    /// Answers everything with a login page, as a captive portal does.
    pub is_portal: bool,
    /// Each request so far: its method, its file and the first byte that it asked for.
    pub requests: Vec<(String, String, usize)>,
}

/// A running hub. It serves until the test's process ends.
pub struct TestHub {
    /// The value for `HF_ENDPOINT`.
    pub endpoint: String,
    repository: Arc<Mutex<Repository>>,
}

impl TestHub {
    /// Starts a hub with these files.
    pub fn start(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a loopback port");
        let endpoint = format!("http://{}", listener.local_addr().expect("a bound port"));
        let repository = Arc::new(Mutex::new(Repository {
            files: files.into_iter().collect(),
            ..Default::default()
        }));
        let served = Arc::clone(&repository);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A client may hang up at any point.
                let _ = served.lock().expect("no test panicked with it").answer(stream);
            }
        });
        Self { endpoint, repository }
    }

    /// The hub's state. It serves nothing while this is held.
    pub fn repository(&self) -> MutexGuard<'_, Repository> {
        self.repository.lock().expect("the server did not panic")
    }
}

impl Repository {
    fn answer(&mut self, mut stream: TcpStream) -> std::io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| {
            lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()))
        };
        let mut words = lines.first().map_or("", String::as_str).split(' ');
        let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        // The path is /org/name/resolve/revision/file.
        let file = path.splitn(6, '/').nth(5).unwrap_or_default();
        let start = header("range: bytes=")
            .and_then(|range| range.trim_end_matches('-').parse().ok())
            .unwrap_or(0);
        self.requests.push((method.to_owned(), file.to_owned(), start));

        let (head, body) = match self.files.get(file) {
            _ if self.is_portal => ("200 OK".to_owned(), &b"<html>Please log in</html>"[..]),
            _ if self.token.is_some() && self.token != header("authorization: bearer ") => {
                ("401 Unauthorized".to_owned(), &[][..])
            }
            None => ("404 Not Found".to_owned(), &[][..]),
            Some(bytes) => {
                let etag = BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes);
                let about = format!("ETag: \"{etag:x}\"\r\nX-Repo-Commit: {COMMIT}");
                if start == 0 || self.ignores_ranges {
                    (format!("200 OK\r\n{about}"), &bytes[..])
                } else {
                    let range = format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len());
                    (
                        format!("206 Partial Content\r\n{about}\r\nContent-Range: {range}"),
                        &bytes[start..],
                    )
                }
            }
        };
        write!(
            stream,
            "HTTP/1.1 {head}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        )?;
        let sent =
            if method == "HEAD" { 0 } else { self.cut_after.unwrap_or(usize::MAX).min(body.len()) };
        stream.write_all(&body[..sent])
    }
}
