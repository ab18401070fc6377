// The page's end of the websocket. Messages are JSON objects.

// `onEnd` gets a sentence for the user. Returns `send`, which drops a message while there is no connection.
export function connect(onMessage, onEnd) {
  const socket = new WebSocket(`ws://${location.host}/socket`);
  let why = "The server has stopped. Start it again, and reload this page.";
  socket.onmessage = (event) => {
    const message = JSON.parse(event.data);
    if (message.fatal) why = message.fatal;
    else onMessage(message);
  };
  socket.onclose = () => onEnd(why);
  return (message) => {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(message));
  };
}
