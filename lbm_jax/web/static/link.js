// The page's end of the websocket, which it opens again by itself. Messages are JSON objects.

const RETRY_MILLISECONDS = 1000;
const DEAD_MILLISECONDS = 5000; // The server sends an empty message each second.
const LOST = "The link to the server is lost. This page reconnects by itself, also to the same command started again.";
const STRANGER = "Another server has this port now. Open the address that it printed.";

// `onOpen` is called for each new connection, and `onEnd` with a sentence for the user whenever there is none.
// Returns `send`, which drops a message while there is no connection.
export function connect({ onOpen, onMessage, onEnd }) {
  let socket, watchdog;

  function open() {
    socket = new WebSocket(`${document.baseURI.replace("http", "ws")}socket?beat`);
    socket.onopen = onOpen;
    socket.onclose = () => retry(LOST);
    socket.onmessage = ({ data }) => {
      watch();
      if (!data) return;
      const message = JSON.parse(data);
      if (message.fatal) end(message.fatal);
      else onMessage(message);
    };
    watch();
  }

  function watch() {
    clearTimeout(watchdog);
    watchdog = setTimeout(retry, DEAD_MILLISECONDS, LOST);
  }

  function end(why) {
    clearTimeout(watchdog);
    socket.onopen = socket.onclose = socket.onmessage = null;
    socket.close();
    onEnd(why);
  }

  function retry(why) {
    end(why);
    setTimeout(async () => {
      try {
        if (!(await serverKnowsTicket())) return retry(STRANGER);
        const token = await (await get("token")).text();
        history.replaceState(null, "", `/?token=${token}`); // A reload needs the token of the server that runs now.
      } catch {
        return retry(LOST);
      }
      open();
    }, RETRY_MILLISECONDS);
  }

  open();
  return (message) => {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
  };
}

function get(path) {
  return fetch(path, { signal: AbortSignal.timeout(DEAD_MILLISECONDS) });
}

// Anyone may have taken the port while the server was down, and must not learn the ticket. site.py describes it.
async function serverKnowsTicket() {
  const bytes = (text) => new TextEncoder().encode(text);
  const ticket = new URL(document.baseURI).pathname.replaceAll("/", "");
  const challenge = crypto.randomUUID();
  const key = await crypto.subtle.importKey("raw", bytes(ticket), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const signature = new Uint8Array(await crypto.subtle.sign("HMAC", key, bytes(challenge)));
  const proof = (await get(`/?challenge=${challenge}`)).headers.get("Proof");
  return proof === [...signature].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}
