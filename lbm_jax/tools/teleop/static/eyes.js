// Draws each eye's camera and the overlay on a square that is fixed to the head, as the cameras are to the robot's.
const SIDE = 768, HALF_WIDTH = 0.62, LINE = 34; // Pixels, the tangent of half the view, and pixels.

const CORNERS = `#version 300 es
uniform mat4 projection;
out vec2 place;
void main() {
  vec2 corner = vec2(gl_VertexID & 1, gl_VertexID >> 1);
  place = vec2(corner.x, 1.0 - corner.y);
  gl_Position = projection * vec4((2.0 * corner - 1.0) * ${HALF_WIDTH}, -1.0, 1.0);
}`;
const COLOURS = `#version 300 es
precision mediump float;
uniform sampler2D image;
in vec2 place;
out vec4 colour;
void main() { colour = texture(image, place); }`;

// Returns a function that draws a viewer's pose.
export async function openEyes(page, session) {
  const gl = document.createElement("canvas").getContext("webgl2", { xrCompatible: true });
  if (!gl) throw new Error("this browser has no WebGL 2");
  const layer = new XRWebGLLayer(session, gl, { antialias: false, depth: false });
  session.updateRenderState({ baseLayer: layer });
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, CORNERS], [gl.FRAGMENT_SHADER, COLOURS]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  gl.useProgram(program);
  const projection = gl.getUniformLocation(program, "projection");
  const [left, right] = ["head_left", "head_right"].map((camera) => ({
    camera,
    texture: gl.createTexture(),
    sheet: new OffscreenCanvas(SIDE, SIDE).getContext("2d"),
  }));

  return (viewer) => {
    gl.bindFramebuffer(gl.FRAMEBUFFER, layer.framebuffer);
    gl.clearColor(0, 0, 0, 1);
    gl.clear(gl.COLOR_BUFFER_BIT);
    for (const view of viewer.views) {
      const eye = view.eye === "right" ? right : left, { x, y, width, height } = layer.getViewport(view);
      const image = page.images.get(eye.camera) ?? [...page.images.values()][0];
      gl.bindTexture(gl.TEXTURE_2D, eye.texture);
      if (eye.lines !== page.lines && image?.complete) {
        paint(eye.sheet, image, page);
        gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, eye.sheet.canvas);
        gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.LINEAR);
        eye.lines = page.lines;
      }
      gl.viewport(x, y, width, height);
      gl.uniformMatrix4fv(projection, false, view.projectionMatrix);
      gl.drawArrays(gl.TRIANGLE_STRIP, 0, 4);
    }
  };
}

function paint(sheet, image, { lines: [instruction, status, problem], colour }) {
  const scale = SIDE / Math.max(image.naturalWidth, image.naturalHeight);
  const width = image.naturalWidth * scale, height = image.naturalHeight * scale;
  sheet.clearRect(0, 0, SIDE, SIDE);
  sheet.drawImage(image, (SIDE - width) / 2, (SIDE - height) / 2, width, height);
  Object.assign(sheet, { font: "24px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  const rows = (text) => text.match(/\S.{0,59}(?=\s|$)|\S{60}/g)?.slice(0, 4) ?? [];
  const below = [[status, colour], ...rows(problem).map((row) => [row, "#82071e"])];
  const bars = [
    ...rows(instruction).map((row, number) => [row, "#1c2128", number * LINE]),
    ...below.map((bar, number) => [...bar, SIDE - (below.length - number) * LINE]),
  ];
  for (const [text, background, top] of bars) {
    sheet.fillStyle = background;
    sheet.fillRect(0, top, SIDE, LINE);
    sheet.fillStyle = "#fff";
    sheet.fillText(text, SIDE / 2, top + LINE / 2, SIDE - 16);
  }
}
